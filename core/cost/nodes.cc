#include "core/cost/nodes.h"

#include <algorithm>
#include <vector>

namespace shardplan {
namespace {

// The groups interleave within blocks of consecutive ids. So only the shortest
// piece into which nodes cut a block matters, and no process need be visited.
int64_t WithDefaultIds(const ProcessMesh& mesh, int mesh_dim, int64_t node) {
  const int64_t stride = mesh.Stride(mesh_dim);
  const int64_t block = stride * mesh.size(mesh_dim);
  const int64_t processes = mesh.process_count();
  int64_t piece = block;
  for (int64_t start = 0; start < processes && node < processes;
       start += block) {
    const int64_t tail = (start + block - 1) % node + 1;
    piece = std::min({piece, node - start % node, tail});
    if (tail == node) break;  // From here on, the pattern repeats.
  }
  return std::max<int64_t>(piece / stride, 1);
}

}  // namespace

int64_t RanksPerNode(const ProcessMesh& mesh, int mesh_dim,
                     int64_t devices_per_node) {
  if (mesh.has_default_ids()) {
    return WithDefaultIds(mesh, mesh_dim, devices_per_node);
  }
  const int64_t size = mesh.size(mesh_dim);
  const int64_t stride = mesh.Stride(mesh_dim);
  const int64_t groups = mesh.process_count() / size;
  int64_t fewest = size;
  std::vector<int64_t> nodes(size);
  for (int64_t group = 0; group < groups && fewest > 1; ++group) {
    const int64_t first = group / stride * stride * size + group % stride;
    for (int64_t i = 0; i < size; ++i) {
      nodes[i] = mesh.ProcessId(first + i * stride) / devices_per_node;
    }
    std::sort(nodes.begin(), nodes.end());
    for (auto run = nodes.begin(); run != nodes.end();) {
      const auto end = std::upper_bound(run, nodes.end(), *run);
      fewest = std::min<int64_t>(fewest, end - run);
      run = end;
    }
  }
  return fewest;
}

}  // namespace shardplan
