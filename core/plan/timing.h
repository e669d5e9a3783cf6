// How a plan's kernels and reshards add up to the time of a step.
// docs/guides/training.md states the rules.
#ifndef SHARDPLAN_CORE_PLAN_TIMING_H_
#define SHARDPLAN_CORE_PLAN_TIMING_H_

#include <vector>

#include "core/cost/cluster.h"
#include "core/plan/context.h"
#include "core/program/timeline.h"

namespace shardplan {

// While a collective runs beside kernels, it takes this share of their speed:
// it occupies some of the device's cores and of its memory bus.
inline constexpr double kContention = 0.1;

// What a phase's time is made of: seconds, or in a search what each counts for.
struct Lanes {
  // Of each microbatch.
  double kernels = 0;  // With the reshards that they wait for.
  double beside = 0;   // Reshards that run beside them.
  double sends = 0;
  // Of the step.
  double beside_once = 0;
  double alone_once = 0;
};

// By phase.
class TimeSheet {
 public:
  // Borrows `timeline`.
  explicit TimeSheet(const Timeline& timeline)
      : timeline_(&timeline), phases_(timeline.phases().size()) {}

  std::vector<Lanes>& phases() { return phases_; }
  const std::vector<Lanes>& phases() const { return phases_; }

  // The entries that these go to.
  Lanes& At(int moment) { return phases_[timeline_->PhaseAt(moment)]; }
  const Lanes& At(int moment) const {
    return phases_[timeline_->PhaseAt(moment)];
  }
  double& OfNode(int node) { return At(timeline_->MomentOf(node)).kernels; }
  double OfNode(int node) const {
    return At(timeline_->MomentOf(node)).kernels;
  }
  double& OfReshard(const Read& read, bool once) {
    return phases_[PhaseOf(read)].*LaneOf(read, once);
  }
  double OfReshard(const Read& read, bool once) const {
    return phases_[PhaseOf(read)].*LaneOf(read, once);
  }

  // With A the kernels' seconds and H those beside them, a phase takes the
  // longer of A + kContention * H and H.
  StageTime Total(const Schedule& schedule) const;
  // What that saves in a step, against running all in turn.
  double HiddenSeconds(const Schedule& schedule) const;

 private:
  int PhaseOf(const Read& read) const {
    return read.beside == kNone ? timeline_->PhaseAt(read.moment) : read.beside;
  }
  static double Lanes::*LaneOf(const Read& read, bool once) {
    if (read.beside == kNone)
      return once ? &Lanes::alone_once : &Lanes::kernels;
    return once ? &Lanes::beside_once : &Lanes::beside;
  }

  const Timeline* timeline_;
  std::vector<Lanes> phases_;
};

// What becomes of an output once it is placed.
struct Ending {
  Cost send;  // To another chunk, or once in a step among tied parameters.
  double optimizer_seconds = 0;

  // `local_bytes` are the output's.
  static Ending Of(const PlanContext& context, const Output& output,
                   double local_bytes);
  Lanes ToLanes(const Output& output) const;
};

Lanes& operator+=(Lanes& sum, const Lanes& more);
double Dot(const Lanes& a, const Lanes& b);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_TIMING_H_
