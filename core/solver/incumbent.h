// The best choice so far, and ways to better it with parts of other choices.
#ifndef SHARDPLAN_CORE_SOLVER_INCUMBENT_H_
#define SHARDPLAN_CORE_SOLVER_INCUMBENT_H_

#include <cstdint>

#include "core/solver/effort.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

// A search minimises cost plus `penalty` per unit of the peak beyond `limit`.
struct Objective {
  double limit;
  double penalty = kForbidden;

  double Value(const Sample& sample) const {
    return sample.outcome.cost +
           (sample.peak > limit ? penalty * (sample.peak - limit) : 0);
  }
};

class Incumbent {
 public:
  Incumbent(const Problem& problem, Objective objective, Effort& effort)
      : problem_(problem), objective_(objective), effort_(effort) {}

  // Evaluates a choice, and keeps it if it is the best.
  SamplePtr Try(Values values);

  int64_t work_per_try() const;

  // Tries choices that take the variables up to some point from one sample and
  // the rest from the other. At any one multiplier repeated parts of a problem
  // all choose alike, so only such a mixture uses up the limit. Neither
  // sample needs to fit, if they overrun at different moments.
  void Splice(const Sample& dearer, const Sample& cheaper);

  // Tries each stretch of variables where `donor` differs from the best choice.
  void Graft(const Sample& donor);

  // Null at first. Of choices with one value, the one with the least peak.
  const SamplePtr& best() const { return best_; }
  double value() const { return best_ ? objective_.Value(*best_) : kForbidden; }

 private:
  // Takes as many of `variables` from `cheaper` as fit, from the first on.
  void SpliceInOrder(const Sample& dearer, const Sample& cheaper,
                     absl::Span<const int> variables);

  const Problem& problem_;
  Objective objective_;
  Effort& effort_;
  SamplePtr best_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_INCUMBENT_H_
