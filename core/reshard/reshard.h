// The cheapest way from one placement of a tensor to another.
#ifndef SHARDPLAN_CORE_RESHARD_RESHARD_H_
#define SHARDPLAN_CORE_RESHARD_RESHARD_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

struct ReshardStep {
  StepKind kind;
  // Outermost first where the step adds or removes cuts, else ascending.
  Cuts mesh_dims;
  DistAttr result;
  Cost cost;
  std::optional<int> gathered_dim;   // The tensor dim that loses `mesh_dims`.
  std::optional<int> scattered_dim;  // The tensor dim that gains them.

  bool operator==(const ReshardStep&) const = default;
};

struct Reshard {
  std::vector<ReshardStep> steps;
  Cost cost;
  // Only in a graph, and then with no steps and no cost.
  bool reused = false;
  bool shape_only = false;
  // Only in a training step, and then with steps.
  bool once = false;
  bool overlapped = false;

  bool operator==(const Reshard&) const = default;
};

// The steps that take `tensor` to `target` in the fewest seconds, and of those
// the fewest steps. `target` is a valid placement of it. Fails with
// INVALID_ARGUMENT about "tensor.<field>" if it is absent or a size is unknown,
// and with RESOURCE_EXHAUSTED past kMaxReshardWork.
absl::StatusOr<Reshard> PlanReshard(const ProcessMesh& mesh,
                                    const Cluster& cluster,
                                    const TensorSpec& tensor,
                                    const DistAttr& target,
                                    const Stop& stop = {});

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_RESHARD_H_
