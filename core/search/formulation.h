// States a search space as a problem for the solver.
#ifndef SHARDPLAN_CORE_SEARCH_FORMULATION_H_
#define SHARDPLAN_CORE_SEARCH_FORMULATION_H_

#include "core/search/choices.h"
#include "core/search/problem_builder.h"
#include "core/search/tensor_costs.h"
#include "core/search/weights.h"

namespace shardplan {

// A feature of the search is one more kind of variable or term, which a file of
// its own adds to the builder.
class Formulation {
 public:
  // Borrows `context` and `space`.
  Formulation(const PlanContext& context, const Space& space,
              CostOptions options);
  Formulation(const Formulation&) = delete;
  Formulation& operator=(const Formulation&) = delete;

  solver::Problem& problem() { return problem_; }
  const ProblemBuilder& builder() const { return builder_; }
  bool can_align() const { return can_align_; }

  Decisions Decide(const solver::Values& values) const {
    return choices_.Decide(values);
  }

 private:
  solver::Outcome Evaluate(const solver::Values& values) const;

  const PlanContext& context_;
  const Space& space_;
  const Weights weights_;
  ProblemBuilder builder_;
  Choices choices_;
  bool can_align_;
  solver::Problem problem_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_FORMULATION_H_
