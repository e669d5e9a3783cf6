// Which block of a tensor each process holds.
#ifndef SHARDPLAN_CORE_PLACEMENT_SHARDS_H_
#define SHARDPLAN_CORE_PLACEMENT_SHARDS_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

struct ShardBox {
  Shape offset;
  Shape shape;
};

// Checks that the tensor is present and that no unknown size is cut. Errors are
// about the tensor's fields.
absl::Status CheckLocatable(const TensorSpec& tensor);

// The block of a locatable tensor that the process at `position` holds.
ShardBox LocateShard(const ProcessMesh& mesh, const TensorSpec& tensor,
                     int64_t position);

// The position of each id, or of every process if there are no ids. Errors are
// about the field "process_ids".
absl::StatusOr<std::vector<int64_t>> FindPositions(
    const ProcessMesh& mesh, absl::Span<const int64_t> process_ids);

// The first position of each group along `mesh_dim` that holds one of
// `positions`, ascending. Its other members follow at the mesh dim's stride.
std::vector<int64_t> FindGroups(const ProcessMesh& mesh, int mesh_dim,
                                absl::Span<const int64_t> positions);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_SHARDS_H_
