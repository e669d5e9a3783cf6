#include "core/placement/local.h"

#include "core/base/errors.h"

namespace shardplan {

absl::Status CheckSizesKnown(ShapeView shape) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != kUnknownSize) continue;
    return Invalid(Indexed("shape", dim),
                   ": got -1, but only a known size can be priced");
  }
  return absl::OkStatus();
}

Shape LocalShape(const ProcessMesh& mesh, ShapeView shape,
                 const DistAttr& dist_attr) {
  Shape local;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    local.push_back(LocalSize(mesh, shape[dim], dist_attr.cuts[dim]));
  }
  return local;
}

double LocalBytes(const ProcessMesh& mesh, ShapeView shape, DType dtype,
                  const DistAttr& dist_attr) {
  return static_cast<double>(ElementCount(LocalShape(mesh, shape, dist_attr))) *
         ByteSize(dtype);
}

DistAttr ForDTensor(const ProcessMesh& mesh, ShapeView shape,
                    DistAttr dist_attr) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    int64_t pieces = 1;
    Cuts ascending;
    for (const int mesh_dim : dist_attr.cuts[dim].ToSet()) {
      pieces *= mesh.size(mesh_dim);
      ascending.push_back(mesh_dim);
    }
    if (shape[dim] % pieces != 0) dist_attr.cuts[dim] = ascending;
  }
  return dist_attr;
}

}  // namespace shardplan
