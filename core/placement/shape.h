// Tensor sizes, some of which are not known until run time.
#ifndef SHARDPLAN_CORE_PLACEMENT_SHAPE_H_
#define SHARDPLAN_CORE_PLACEMENT_SHAPE_H_

#include <cstdint>
#include <limits>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/types/span.h"

namespace shardplan {

inline constexpr int64_t kUnknownSize = -1;
inline constexpr int64_t kSaturatedSize = std::numeric_limits<int64_t>::max();

using Shape = absl::InlinedVector<int64_t, 6>;
using ShapeView = absl::Span<const int64_t>;

// Size arithmetic. An unknown operand gives an unknown result, and overflow
// gives kSaturatedSize, which CheckShape refuses.
inline int64_t AddSizes(int64_t a, int64_t b) {
  if (a == kUnknownSize || b == kUnknownSize) return kUnknownSize;
  int64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? kSaturatedSize : sum;
}

inline int64_t MultiplySizes(int64_t a, int64_t b) {
  if (a == kUnknownSize || b == kUnknownSize) return kUnknownSize;
  int64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? kSaturatedSize : product;
}

inline int64_t ElementCount(ShapeView shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count = MultiplySizes(count, size);
  return count;
}

// `divisor` is positive. The contract lets an unknown size divide by anything.
inline bool Divides(int64_t divisor, int64_t size) {
  return size == kUnknownSize || size % divisor == 0;
}

inline int64_t DivideSize(int64_t size, int64_t divisor) {
  return size == kUnknownSize ? kUnknownSize : size / divisor;
}

// `size` is known and `divisor` is positive.
inline int64_t CeilDivide(int64_t size, int64_t divisor) {
  return size / divisor + (size % divisor != 0 ? 1 : 0);
}

inline bool SizesMatch(int64_t a, int64_t b) {
  return a == b || a == kUnknownSize || b == kUnknownSize;
}

// The shape that right-aligned broadcasting gives, if `a` and `b` fit it.
Shape BroadcastShape(ShapeView a, ShapeView b);

// Checks a shape against the limits. Afterwards no product of its known sizes
// overflows. Errors are about the field "shape".
absl::Status CheckShape(ShapeView shape);

// "[8, -1, 64]", cut short past the largest rank.
std::string FormatSizes(ShapeView sizes);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_SHAPE_H_
