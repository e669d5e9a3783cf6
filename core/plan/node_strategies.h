// What both policies need to choose a node's strategy.
#ifndef SHARDPLAN_CORE_PLAN_NODE_STRATEGIES_H_
#define SHARDPLAN_CORE_PLAN_NODE_STRATEGIES_H_

#include "absl/status/status.h"
#include "core/inference/strategy.h"
#include "core/plan/context.h"
#include "core/program/program.h"

namespace shardplan {

// Finds the strategy of a gradient kernel that goes with its forward kernel's.
class GradientTie {
 public:
  // Borrows both.
  GradientTie(const TypedOp& gradient, const ProcessMesh& mesh);

  // It cuts each operand as `forward` cuts its counterpart, if the gradient's
  // rule allows that, and keeps no partial.
  Strategy Follow(const Answer& forward) const;

  // The mesh dims along which `strategy` could take the results' gradients as
  // partial sums.
  MeshDimSet SummableDims(const Strategy& strategy) const;
  static Strategy WithSumsKept(Strategy strategy, MeshDimSet mesh_dims);

 private:
  const TypedOp& op_;
  const ProcessMesh& mesh_;
  Signature obedient_;  // Without the hints that make propagation keep whole.
};

// Of a node with one operand and one result of its shape: the strategy that
// cuts both as `dist_attr` does, and keeps no partial.
Strategy CutLike(const Signature& signature, const DistAttr& dist_attr);

bool MeetsPins(const Program& program, int node, const Answer& answer);

// For when no strategy of the node meets them.
absl::Status UnmetPins(const PlanContext& context, int node);

// Every kind of partial that some pin asks for.
ReduceSet PinnedKinds(const Program& program);

ReduceSet KindsOf(const DistAttr& dist_attr);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_NODE_STRATEGIES_H_
