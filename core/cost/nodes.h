// How a mesh's processes fall into nodes.
#ifndef SHARDPLAN_CORE_COST_NODES_H_
#define SHARDPLAN_CORE_COST_NODES_H_

#include <cstdint>

#include "core/placement/mesh.h"

namespace shardplan {

// The fewest processes that any group along `mesh_dim` has in a node that it
// touches, when process p is in node p / `devices_per_node`. A group along
// several mesh dims has at least the product of their counts.
//
// On a 4x4 mesh in nodes of 8, mesh dim 0 has 2 and mesh dim 1 has 4.
int64_t RanksPerNode(const ProcessMesh& mesh, int mesh_dim,
                     int64_t devices_per_node);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_NODES_H_
