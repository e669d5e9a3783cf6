// Branch and bound over the variables' domains.
#ifndef SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_
#define SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_

#include <cstdint>
#include <map>
#include <optional>

#include "core/solver/effort.h"
#include "core/solver/incumbent.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/problem.h"
#include "core/solver/relaxation.h"

namespace shardplan::solver {

class BranchAndBound {
 public:
  // Borrows `problem` and `effort`. The limit is on the search's own work.
  BranchAndBound(Problem& problem, Objective objective, double relative_gap,
                 int64_t work_limit, Effort& effort);

  // Bounds the most promising region that is left, looks for choices in it, and
  // splits it. After the first iteration there is a best choice, unless none
  // can fit.
  void Iterate();

  // Undoes all splits, which were made without knowing of this choice.
  void RestartFrom(const Values& values);

  // Whether no region or no work is left.
  bool exhausted() const;
  bool within_gap() const { return WithinGap(lower_bound(), relative_gap_); }
  double lower_bound() const;
  Incumbent& incumbent() { return incumbent_; }

 private:
  struct Region {
    Domains domains;
    Multipliers multipliers;  // Those that gave its bound.
    double bound = 0;
    bool is_root = false;
  };
  // How hard one round tries.
  struct Intensity {
    int sweeps;
    int width;
  };
  struct Round {
    SamplePtr sample;  // Null if the bound made one needless.
    double doubt = 0;  // How much less than the sample a choice could cost.
  };

  bool OutOfWork() const;
  bool WithinGap(double bound, double gap) const;
  bool Satisfied(const Region& region) const;
  // What a gain in a bound of this size must exceed to be worth more work.
  double Tolerance(double bound) const;
  bool Contains(const Domains& domains, const Values& values) const;

  // Returns the samples that the region's best multipliers leave in a tie.
  std::vector<SamplePtr> Explore(Region& region);
  Round RunRound(const Multipliers& multipliers, Intensity intensity,
                 Region& region);
  // The next multipliers to try, unless none promises a better bound.
  std::optional<Proposal> NextProposal(double reached,
                                       std::vector<SamplePtr>& mixture);
  void Recombine(const std::vector<SamplePtr>& mixture);
  void Branch(Region region, const std::vector<SamplePtr>& mixture);

  const Problem& problem_;
  const Objective objective_;
  const double relative_gap_;
  int64_t work_left_;
  Effort& effort_;
  int64_t iteration_began_ = 0;  // On `effort_`.

  Relaxation relaxation_;
  MultiplierSearch multiplier_search_;
  Incumbent incumbent_;
  std::multimap<double, Region> regions_;  // By bound.
  double cost_scale_ = 0;  // About what the cheapest choice costs.
  // Multipliers rise in stages, since far too high ones teach nothing.
  double multiplier_cap_ = 0;
  int raises_in_vain_ = 0;  // With no choice that fits.
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_
