// Branch and bound over the variables' domains.
#ifndef SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_
#define SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/solver/effort.h"
#include "core/solver/incumbent.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/problem.h"
#include "core/solver/progress.h"
#include "core/solver/relaxation.h"
#include "core/solver/tuning.h"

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

  // Whether no region or no work is left, or work no longer pays.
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
    // What the region that it was split from had learnt. The start may be null.
    int width = 0;  // Of the beam.
    std::vector<SamplePtr> samples;
    std::shared_ptr<const Relaxation::Snapshot> start;
  };
  struct Round {
    SamplePtr sample;      // Null if the bound made one needless.
    double doubt = 0;      // How much less than the sample a choice could cost.
    double gain = 0;       // In the region's bound.
    bool settled = false;  // Whether the sweeps had stopped raising the bound.
  };

  bool OutOfWork() const;
  bool WithinGap(double bound, double gap) const;
  bool Satisfied(const Region& region) const;
  // What a gain in a bound of this size must exceed to be worth more work.
  double Tolerance(double bound) const;
  int64_t work() const {
    return work_done_ + effort_.spent() - iteration_began_;
  }
  void NoteProgress(double bound);
  // The known choices that are best at these multipliers.
  std::vector<const Values*> Guides(const Multipliers& multipliers) const;

  // Returns the samples that the region's best multipliers leave in a tie.
  std::vector<SamplePtr> Explore(Region& region);
  // It sweeps up to as many times as its beam is wide.
  Round RunRound(const Multipliers& multipliers, int width, Region& region);
  // The value of the best sample at these multipliers.
  double Reached(const Multipliers& multipliers) const;
  // Whether the samples overrun, and are far cheaper than the best choice. Then
  // higher multipliers may give a good one that fits, if not a better bound.
  bool SeeksFit(const Proposal& proposal) const;
  // The next multipliers to try, unless none promises a better bound.
  std::optional<Proposal> NextProposal(double reached,
                                       std::vector<SamplePtr>& mixture);
  // Whether the best choice is `times` as far above the proposal's value as the
  // region's bound is below it, so that better multipliers would do little.
  bool Outweighs(const Proposal& proposal, const Region& region,
                 double times) const;
  // Whether a harder round could close much of the region's gap.
  bool WorthHarderRound(const Round& round, int width,
                        const Region& region) const;
  void Recombine(std::vector<SamplePtr> mixture, const Region& region);
  void Branch(Region region, const std::vector<SamplePtr>& mixture);

  const Problem& problem_;
  const Objective objective_;
  const double relative_gap_;
  const int64_t work_limit_;
  int64_t work_done_ = 0;  // In earlier iterations.
  Effort& effort_;
  int64_t iteration_began_ = 0;  // On `effort_`.

  Relaxation relaxation_;
  MultiplierSearch multiplier_search_;
  Incumbent incumbent_;
  std::optional<Tuning> tuning_;  // Once it is needed.
  Progress progress_;
  std::vector<SamplePtr> recombined_;      // The last mixture that was.
  std::multimap<double, Region> regions_;  // By bound.
  double cost_scale_ = 0;  // About what the cheapest choice costs.
  // Multipliers rise in stages, since far too high ones teach nothing.
  double multiplier_cap_ = 0;
  int raises_in_vain_ = 0;  // With no choice that fits.
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_BRANCH_AND_BOUND_H_
