#include "core/placement/shards.h"

#include <algorithm>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {

absl::Status CheckLocatable(const TensorSpec& tensor) {
  if (tensor.absent) {
    return Invalid("absent: got true, but only a present tensor has shards");
  }
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.shape[dim] == kUnknownSize &&
        !tensor.dist_attr.cuts[dim].empty()) {
      return Invalid(Indexed("shape", dim),
                     ": got -1, but a dim that is cut needs a known size");
    }
  }
  return absl::OkStatus();
}

ShardBox LocateShard(const ProcessMesh& mesh, const TensorSpec& tensor,
                     int64_t position) {
  ShardBox box = {.offset = Shape(tensor.rank(), 0), .shape = tensor.shape};
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    int64_t& size = box.shape[dim];
    for (const int mesh_dim : tensor.dist_attr.cuts[dim]) {
      const int64_t chunk = CeilDivide(size, mesh.size(mesh_dim));
      const int64_t start =
          std::min(size, chunk * mesh.Coordinate(position, mesh_dim));
      box.offset[dim] += start;
      size = std::min(chunk, size - start);
    }
  }
  return box;
}

absl::StatusOr<std::vector<int64_t>> FindPositions(
    const ProcessMesh& mesh, absl::Span<const int64_t> process_ids) {
  const int64_t processes = mesh.process_count();
  if (process_ids.empty()) {
    std::vector<int64_t> all(processes);
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  if (std::ssize(process_ids) > processes) {
    return Invalid("process_ids: got ", process_ids.size(),
                   " ids, but the mesh has ", processes, " processes");
  }
  RETURN_IF_ERROR(CheckProcessIds(process_ids));

  constexpr int64_t kMissing = -1;
  std::vector<int64_t> positions(process_ids.size(), kMissing);
  if (mesh.has_default_ids()) {
    for (size_t i = 0; i < process_ids.size(); ++i) {
      if (process_ids[i] < processes) positions[i] = process_ids[i];
    }
  } else {
    absl::flat_hash_map<int64_t, size_t> index_of(process_ids.size());
    for (size_t i = 0; i < process_ids.size(); ++i) {
      index_of[process_ids[i]] = i;
    }
    for (int64_t position = 0; position < processes; ++position) {
      const auto listed = index_of.find(mesh.ProcessId(position));
      if (listed != index_of.end()) positions[listed->second] = position;
    }
  }
  for (size_t i = 0; i < positions.size(); ++i) {
    if (positions[i] == kMissing) {
      return Invalid(Indexed("process_ids", i), ": got ", process_ids[i],
                     ", but the mesh has no such process");
    }
  }
  return positions;
}

std::vector<int64_t> FindGroups(const ProcessMesh& mesh, int mesh_dim,
                                absl::Span<const int64_t> positions) {
  const int64_t stride = mesh.Stride(mesh_dim);
  std::vector<bool> seen(mesh.process_count());
  std::vector<int64_t> firsts;
  for (const int64_t position : positions) {
    const int64_t first =
        position - stride * mesh.Coordinate(position, mesh_dim);
    if (!seen[first]) firsts.push_back(first);
    seen[first] = true;
  }
  std::sort(firsts.begin(), firsts.end());
  return firsts;
}

}  // namespace shardplan
