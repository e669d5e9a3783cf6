// What both policies need to choose a step's strategy.
#ifndef SHARDPLAN_CORE_GRAPH_STEP_STRATEGIES_H_
#define SHARDPLAN_CORE_GRAPH_STEP_STRATEGIES_H_

#include "absl/status/status.h"
#include "core/graph/job.h"
#include "core/graph/program.h"
#include "core/inference/strategy.h"

namespace shardplan {

// Finds the strategy of a gradient kernel that goes with its forward kernel's.
class GradientTie {
 public:
  // Borrows both.
  GradientTie(const Kernel& gradient, const ProcessMesh& mesh);

  // It cuts each operand as `forward` cuts its counterpart, if the gradient's
  // rule allows that, and keeps no partial.
  Strategy Follow(const Answer& forward) const;

  // The mesh dims along which `strategy` could take the results' gradients as
  // partial sums.
  MeshDimSet SummableDims(const Strategy& strategy) const;
  static Strategy WithSumsKept(Strategy strategy, MeshDimSet mesh_dims);

 private:
  const Kernel& kernel_;
  const ProcessMesh& mesh_;
  Signature obedient_;  // Without the hints that make propagation keep whole.
};

bool MeetsPins(const Program& program, int step, const Answer& answer);

// For when no strategy of the step meets them.
absl::Status UnmetPins(const PlanningJob& job, int step);

// Every kind of partial that some pin asks for.
ReduceSet PinnedKinds(const Program& program);

ReduceSet KindsOf(const DistAttr& dist_attr);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_STEP_STRATEGIES_H_
