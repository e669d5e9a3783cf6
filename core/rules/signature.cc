#include "core/rules/signature.h"

namespace shardplan {
namespace {

// Learns what it can about the factors of a dim that turns out to have `size`.
// Returns whether they can multiply to that.
bool SettleFactors(absl::Span<const FactorId> ids, int64_t size,
                   absl::Span<Factor> factors) {
  int64_t known = 1;
  absl::InlinedVector<Factor*, 2> open;
  for (const FactorId id : ids) {
    if (factors[id].size == kUnknownSize) {
      open.push_back(&factors[id]);
    } else {
      known = MultiplySizes(known, factors[id].size);
    }
  }
  if (open.empty() || known == 0) return true;
  if (open.size() == 1) open[0]->size = size / known;
  if (open[0]->size == 1) open[0]->role = Factor::Role::kWhole;
  // The dim no longer divides by anything, so its minor factors may not.
  for (size_t i = 1; i < open.size(); ++i) open[i]->role = Factor::Role::kWhole;
  return size % known == 0;
}

}  // namespace

bool Signature::Settle(const Dims& tensor, ShapeView shape) {
  if (std::ssize(shape) != tensor.size()) return false;
  for (int axis = 0; axis < tensor.size(); ++axis) {
    int64_t& size = dims[static_cast<int>(tensor[axis])].size;
    if (size == shape[axis] || shape[axis] == kUnknownSize) continue;
    if (size != kUnknownSize ||
        !SettleFactors(FactorsOf(tensor[axis]), shape[axis],
                       absl::MakeSpan(factors))) {
      return false;
    }
    size = shape[axis];
  }
  return true;
}

}  // namespace shardplan
