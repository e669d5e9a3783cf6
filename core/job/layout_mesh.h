// The mesh of a named layout. From the inside, a stage's devices are tensor,
// context and data. The experts take the same devices as expert_tensor, expert
// and the rest. The mesh has a dim between each two of all those boundaries.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_MESH_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_MESH_H_

#include <string>
#include <vector>

#include "core/job/job.h"
#include "core/placement/mesh.h"

namespace shardplan {

struct LayoutMesh {
  // `layout` passes CheckLayout.
  static LayoutMesh Of(const Layout& layout);

  Shape shape;
  std::vector<std::string> dim_names;
  // Each of these two sets divides all of a stage's dims.
  Cuts data, context, tensor;
  Cuts expert_data, expert, expert_tensor;
};

inline Cuts operator+(Cuts outer, Cuts inner) {
  outer.Append(inner);
  return outer;
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_MESH_H_
