#include "core/rules/signature.h"

namespace shardplan {

bool Signature::Settle(const Dims& tensor, ShapeView shape) {
  if (std::ssize(shape) != tensor.size()) return false;
  for (int axis = 0; axis < tensor.size(); ++axis) {
    DimEntry& entry = dims[static_cast<int>(tensor[axis])];
    if (!SizesMatch(entry.size, shape[axis])) return false;
    if (entry.size != kUnknownSize) continue;
    entry.size = shape[axis];
    for (const FactorId id : FactorsOf(tensor[axis])) {
      if (entry.factor_count == 1) factors[id].size = entry.size;
      if (entry.size == 1) factors[id].role = Factor::Role::kWhole;
    }
  }
  return true;
}

}  // namespace shardplan
