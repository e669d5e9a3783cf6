#ifndef SHARDPLAN_CORE_PLACEMENT_TENSOR_SPEC_H_
#define SHARDPLAN_CORE_PLACEMENT_TENSOR_SPEC_H_

#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/placement/dtype.h"
#include "core/placement/mesh.h"
#include "core/placement/partials.h"
#include "core/placement/shape.h"

namespace shardplan {

// A placement. Each mesh dim cuts one tensor dim, holds a partial, or holds
// copies.
struct DistAttr {
  absl::InlinedVector<Cuts, 6> cuts;  // Per tensor dim.
  Partials partials;

  bool operator==(const DistAttr&) const = default;
  bool operator<(const DistAttr& other) const {
    return cuts != other.cuts ? cuts < other.cuts : partials < other.partials;
  }
  template <typename H>
  friend H AbslHashValue(H state, const DistAttr& dist_attr) {
    return H::combine(std::move(state), dist_attr.cuts, dist_attr.partials);
  }
};

// Those that cut the tensor or hold a partial.
inline MeshDimSet MeshDimsOf(const DistAttr& dist_attr) {
  MeshDimSet used = dist_attr.partials.mesh_dims();
  for (const Cuts cuts : dist_attr.cuts) used |= cuts.ToSet();
  return used;
}

// The core takes only valid ones: the shape passes CheckShape, `cuts` has the
// shape's rank, each mesh dim exists and is used at most once, and the dtype
// can hold the partials.
struct TensorSpec {
  Shape shape;
  DistAttr dist_attr;
  DType dtype = DType::kFloat32;
  bool absent = false;

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const TensorSpec&) const = default;
};

using TensorSpecs = absl::InlinedVector<TensorSpec, 4>;

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_TENSOR_SPEC_H_
