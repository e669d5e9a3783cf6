#ifndef SHARDPLAN_CORE_RESHARD_RESHARD_TABLE_H_
#define SHARDPLAN_CORE_RESHARD_RESHARD_TABLE_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

// What PlanReshard would charge one tensor, up to rounding, from each of many
// placements to each of many. One large table is much quicker to fill than
// several small ones.
class ReshardTable {
 public:
  // Every size of `shape` is known, and the placements are valid for it. They
  // may repeat. Fails with RESOURCE_EXHAUSTED past kMaxReshardTableWork.
  static absl::StatusOr<ReshardTable> Create(const ProcessMesh& mesh,
                                             const Cluster& cluster,
                                             ShapeView shape, DType dtype,
                                             absl::Span<const DistAttr> sources,
                                             absl::Span<const DistAttr> targets,
                                             const Stop& stop = {});

  // By index into `sources` and `targets`.
  double seconds(size_t source, size_t target) const {
    return seconds_[source * targets_ + target];
  }

 private:
  ReshardTable(size_t sources, size_t targets)
      : targets_(targets), seconds_(sources * targets) {}

  size_t targets_;
  std::vector<double> seconds_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_RESHARD_TABLE_H_
