#include "core/inference/legality.h"

namespace shardplan {

bool LeavesEmptyShard(const ProcessMesh& mesh, int64_t size, Cuts cuts,
                      int mesh_dim) {
  cuts.push_back(mesh_dim);
  // A cut makes full chunks of each length so far, and a last one.
  absl::InlinedVector<int64_t, 16> lengths = {size};
  for (const int cut : cuts) {
    const int64_t pieces = mesh.size(cut);
    for (size_t i = lengths.size(); i-- > 0;) {
      const int64_t chunk = (lengths[i] - 1) / pieces + 1;
      const int64_t last = lengths[i] - chunk * (pieces - 1);
      if (last <= 0) return true;
      lengths[i] = chunk;
      if (last != chunk) lengths.push_back(last);
    }
  }
  return false;
}

ReduceSet KeepableKinds(const Signature& signature, int group) {
  SmallSet<DType> dtypes;
  for (const Operand& input : signature.inputs) {
    if (input.present && input.linear_groups.contains(group)) {
      dtypes.insert(input.dtype);
    }
  }
  if (dtypes.empty()) return {};
  for (const Operand& output : signature.outputs) {
    if (output.present) dtypes.insert(output.dtype);
  }
  ReduceSet kinds = signature.linear_kinds[group];
  for (const DType dtype : dtypes) {
    // Converting to or from an exact type does not commute with a reduction.
    if (dtypes.size() > 1 && !IsInexact(dtype)) return {};
    for (const Reduce kind : kinds) {
      if (!CanHold(dtype, kind)) kinds = kinds - ReduceSet{kind};
    }
  }
  return kinds;
}

}  // namespace shardplan
