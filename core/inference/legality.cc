#include "core/inference/legality.h"

namespace shardplan {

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
