#ifndef SHARDPLAN_CORE_SOLVER_PROGRESS_H_
#define SHARDPLAN_CORE_SOLVER_PROGRESS_H_

#include <algorithm>
#include <cstdint>

#include "core/solver/problem.h"

namespace shardplan::solver {

// Tells when a search's work no longer pays: when the gap has not lost 5%
// of itself for a while. That while is a third of all the work so far, and at
// least an amount that grows with what is left to gain.
class Progress {
 public:
  // A search that wants no gap at all never stalls.
  explicit Progress(double wanted_gap) : wanted_gap_(wanted_gap) {}

  // `work` is all of the search's. Without a choice, the gap is forbidden.
  void Note(int64_t work, double gap) {
    if (gap <= kGain * gap_) {
      gap_ = gap;
      gained_at_ = work;
    }
    if (wanted_gap_ == 0) return;
    const double patience = kPatience * std::min(gap_ / wanted_gap_, kMostGaps);
    const int64_t idle = work - gained_at_;
    stalled_ = 3 * idle > work && static_cast<double>(idle) > patience;
  }

  bool stalled() const { return stalled_; }

 private:
  static constexpr double kGain = 0.95;
  static constexpr double kPatience = 300e6;  // For each wanted gap.
  static constexpr double kMostGaps = 5;

  double wanted_gap_;
  double gap_ = kForbidden;  // At the last gain.
  int64_t gained_at_ = 0;
  bool stalled_ = false;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_PROGRESS_H_
