#include "core/reshard/reshard.h"

#include "core/base/errors.h"
#include "core/placement/local.h"
#include "core/reshard/search.h"

namespace shardplan {

absl::StatusOr<Reshard> PlanReshard(const ProcessMesh& mesh,
                                    const Cluster& cluster,
                                    const TensorSpec& tensor,
                                    const DistAttr& target, const Stop& stop) {
  if (tensor.absent) {
    return Invalid("tensor.absent: got true, but only a present tensor moves");
  }
  if (const absl::Status known = CheckSizesKnown(tensor.shape); !known.ok()) {
    return Within("tensor", known);
  }
  if (tensor.dist_attr == target) return Reshard();
  WorkMeter meter("process_mesh", kMaxReshardWork, stop);
  return ReshardSearch::Plan(mesh, cluster, tensor, target, meter);
}

}  // namespace shardplan
