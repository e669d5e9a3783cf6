#include "core/placement/mesh.h"

#include <algorithm>
#include <functional>
#include <vector>

#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {

absl::Status CheckProcessIds(absl::Span<const int64_t> process_ids) {
  bool ascending = true;
  for (size_t i = 0; i < process_ids.size(); ++i) {
    if (process_ids[i] < 0) {
      return Invalid(Indexed("process_ids", i), ": got ", process_ids[i],
                     ", but an id is 0 or more");
    }
    ascending = ascending && (i == 0 || process_ids[i - 1] < process_ids[i]);
  }
  if (ascending) return absl::OkStatus();
  std::vector<int64_t> sorted(process_ids.begin(), process_ids.end());
  std::sort(sorted.begin(), sorted.end());
  const auto repeated = std::adjacent_find(sorted.begin(), sorted.end());
  if (repeated != sorted.end()) {
    return Invalid("process_ids: got ", *repeated,
                   " twice, but ids must be distinct");
  }
  return absl::OkStatus();
}

absl::StatusOr<ProcessMesh> ProcessMesh::Create(
    ShapeView shape, absl::Span<const int64_t> process_ids) {
  if (shape.empty()) {
    return Invalid("shape: got no dims, but a mesh needs at least 1");
  }
  if (std::ssize(shape) > kMaxMeshRank.value) {
    return PastLimit("shape", shape.size(), "dims", kMaxMeshRank);
  }
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < 1) {
      return Invalid(Indexed("shape", i), ": got ", shape[i],
                     ", but a mesh dim's size is 1 or more");
    }
  }
  const int64_t processes = ElementCount(shape);
  if (processes > kMaxProcesses.value) {
    return PastLimit("shape", processes, "processes", kMaxProcesses);
  }
  if (!process_ids.empty() && std::ssize(process_ids) != processes) {
    return Invalid("process_ids: got ", process_ids.size(),
                   " ids, but the mesh has ", processes, " processes");
  }
  RETURN_IF_ERROR(CheckProcessIds(process_ids));
  return ProcessMesh(shape, process_ids);
}

}  // namespace shardplan
