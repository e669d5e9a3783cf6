#include "core/reshard/reshard.h"

#include <utility>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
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
  ASSIGN_OR_RETURN(std::optional<Reshard> reshard,
                   ReshardSearch(mesh, cluster, tensor, target)
                       .To(target, ReshardSearch::kAnySeconds, meter));
  return *std::move(reshard);
}

}  // namespace shardplan
