// How a plan's kernels and reshards add up to the time of a step.
// docs/guides/training.md states the rules.
#ifndef SHARDPLAN_CORE_PLAN_TIMING_H_
#define SHARDPLAN_CORE_PLAN_TIMING_H_

#include <vector>

#include "core/cost/cluster.h"
#include "core/plan/context.h"
#include "core/program/timeline.h"

namespace shardplan {

// What a phase's time is made of, in seconds.
struct Lanes {
  // Of each microbatch.
  double kernels = 0;  // With the reshards that they wait for.
  double beside = 0;   // Reshards that run beside them.
  double sends = 0;
  // Of the step.
  double beside_once = 0;
  double alone_once = 0;
  // What the host takes to launch a microbatch's kernels, which wait for it.
  double launches = 0;

  // The lane that the read's reshard goes to.
  double& OfReshard(const Read& read, bool once) {
    if (read.beside == kNone) return once ? alone_once : kernels;
    return once ? beside_once : beside;
  }
  bool operator==(const Lanes&) const = default;
};

// One entry of a time sheet: a node's kernel, or what becomes of a tensor.
struct Charge {
  int moment;
  int node;    // Or kNone, for an output.
  int tensor;  // Or kNone, for a kernel.
  Lanes lanes;
  int beside = kNone;  // The phase that it goes to, if not that of its moment.
};

// What a phase takes in each microbatch, and what it adds once in a step.
struct PhaseTime {
  double each_seconds;
  double once_seconds;
};

// With A the longer of the kernels' and their launches' seconds, and H those
// beside them, a phase takes the longer of A + contention * H and H. `rounds`
// is as for a TimeSheet.
PhaseTime TimeOf(const Lanes& lanes, int rounds,
                 double contention = kContention);

// By phase.
class TimeSheet {
 public:
  // Borrows `timeline`. What a step does once hides behind the kernels of
  // `rounds` microbatches.
  explicit TimeSheet(const Timeline& timeline, int rounds = 1,
                     double contention = kContention)
      : timeline_(&timeline),
        rounds_(rounds),
        contention_(contention),
        phases_(timeline.phases().size()) {}

  const std::vector<Lanes>& phases() const { return phases_; }

  // The entries that these go to.
  Lanes& At(int moment) { return phases_[timeline_->PhaseAt(moment)]; }
  double& OfNode(int node) { return At(timeline_->MomentOf(node)).kernels; }
  double& OfReshard(const Read& read, bool once) {
    return (read.beside == kNone ? At(read.moment) : phases_[read.beside])
        .OfReshard(read, once);
  }

  void Add(const Charge& charge);

  StageTime Total(const Schedule& schedule) const;
  // What that saves in a step, against running all in turn.
  double HiddenSeconds(const Schedule& schedule) const;
  // How long the kernels of a step wait for the host.
  double WaitingSeconds(const Schedule& schedule) const;

 private:
  const Timeline* timeline_;
  int rounds_;
  double contention_;
  std::vector<Lanes> phases_;
};

// An interleaved stage runs a chunk on as many microbatches in a row as there
// are stages, and flat buffers let the next chunk's weights move all that
// while.
inline int RoundsOf(bool flat_buffers, const Schedule& schedule) {
  return flat_buffers && schedule.chunks > 1 ? schedule.stages : 1;
}

// Whether the reshard of a tensor runs beside the kernels of its own phase.
// Conventions may let activations' gathers and scatters do so, but for those
// along the batch, as experts have. Gathering one again always can, since only
// a weight's gradient needs it.
bool RunsBesideOwnPhase(const Program& program, const Read& read,
                        const Reshard& reshard);

// What becomes of an output once it is placed.
struct Ending {
  Cost send;  // To another chunk, or once in a step among tied parameters.
  double optimizer_seconds = 0;
  bool sends_beside = false;  // The kernels do not wait for it.

  // `local_bytes` are the output's.
  static Ending Of(const PlanContext& context, const Output& output,
                   double local_bytes);
  Lanes ToLanes(const Output& output) const;
};

Lanes& operator+=(Lanes& sum, const Lanes& more);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_TIMING_H_
