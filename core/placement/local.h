// What the mesh's first process holds of a tensor. No process holds more.
#ifndef SHARDPLAN_CORE_PLACEMENT_LOCAL_H_
#define SHARDPLAN_CORE_PLACEMENT_LOCAL_H_

#include <cstdint>

#include "absl/status/status.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

// Checks that every size is known, as all below need. Errors are about the
// field "shape".
absl::Status CheckSizesKnown(ShapeView shape);

// Rounding up at each nested cut equals rounding up once.
inline int64_t LocalSize(const ProcessMesh& mesh, int64_t size, Cuts cuts) {
  return cuts.empty() ? size : CeilDivide(size, mesh.Pieces(cuts));
}

Shape LocalShape(const ProcessMesh& mesh, ShapeView shape,
                 const DistAttr& dist_attr);

// A double, because the largest tensors have more bytes than an int64 counts.
double LocalBytes(const ProcessMesh& mesh, ShapeView shape, DType dtype,
                  const DistAttr& dist_attr);

// None if the tensor is absent.
inline double LocalBytes(const ProcessMesh& mesh, const TensorSpec& tensor) {
  return tensor.absent
             ? 0
             : LocalBytes(mesh, tensor.shape, tensor.dtype, tensor.dist_attr);
}

// The nearest placement that PyTorch's DTensor can hold. It cuts in mesh order,
// and can feign another order only where the pieces are even.
DistAttr ForDTensor(const ProcessMesh& mesh, ShapeView shape,
                    DistAttr dist_attr);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_LOCAL_H_
