// What each second counts for in the solver's cost, which must be a sum.
//
// The cost is a stage's amortized time. With A a phase's kernels and H the
// reshards beside them, that time has a part max(A + eH, H), which is no sum.
// But for any *exposure* x from 0 to 1, it is at least
//
//   (1 - x) * (A + eH) + x * H
//
// So the least cost at any exposures is a bound. It is tight at x = 0 where the
// kernels hide all, and at x = 1 where they do not. Each plan that is found is
// a plane above the bound as a function of the exposures, and the highest point
// under all the planes is the next to try.
#ifndef SHARDPLAN_CORE_SEARCH_WEIGHTS_H_
#define SHARDPLAN_CORE_SEARCH_WEIGHTS_H_

#include <vector>

#include "core/plan/context.h"
#include "core/plan/timing.h"

namespace shardplan {

class Weights {
 public:
  // Borrows the timeline. All exposures are 0.
  explicit Weights(const PlanContext& context);

  // They are from 0 to 1, and positive wherever there is a cost.
  const TimeSheet& sheet() const { return weights_; }
  double Weigh(const TimeSheet& seconds) const;

  // Learns of a plan that fits.
  void Add(const TimeSheet& seconds);
  // Moves to the most promising exposures, and returns the highest bound that
  // any could give.
  double Adjust();

 private:
  // A plan's cost at exposures of 0, and its slope along each.
  struct Plane {
    double cost;
    std::vector<double> slopes;
  };

  // Equal layers share two exposures: for the one microbatch that has the
  // step's own reshards beside it too, and for all others.
  void Set(const std::vector<double>& exposures);

  const double once_;       // The weight of what a step does once.
  std::vector<int> kinds_;  // By phase.
  int kind_count_ = 1;
  TimeSheet weights_;
  TimeSheet hidden_weights_;  // At exposures of 0.
  std::vector<Plane> planes_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_WEIGHTS_H_
