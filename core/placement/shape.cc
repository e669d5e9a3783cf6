#include "core/placement/shape.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/errors.h"

namespace shardplan {

Shape BroadcastShape(ShapeView a, ShapeView b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape result(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = result[a.size() - b.size() + i];
    if (size == 1 || (size == kUnknownSize && b[i] != 1)) size = b[i];
  }
  return result;
}

absl::Status CheckShape(ShapeView shape) {
  if (std::ssize(shape) > kMaxTensorRank.value) {
    return PastLimit("shape", shape.size(), "dims", kMaxTensorRank);
  }
  int64_t elements = 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] < kUnknownSize) {
      return Invalid(Indexed("shape", i), ": got ", shape[i],
                     ", but a size is 0 or more, or -1 if unknown");
    }
    // A zero must not hide an overflow among the other sizes.
    if (shape[i] > 1) elements = MultiplySizes(elements, shape[i]);
  }
  if (elements > kMaxTensorElements.value) {
    return PastLimit("shape", elements, "elements", kMaxTensorElements);
  }
  return absl::OkStatus();
}

std::string FormatSizes(ShapeView sizes) {
  const ShapeView shown = sizes.subspan(0, kMaxTensorRank.value);
  return absl::StrCat("[", absl::StrJoin(shown, ", "),
                      shown.size() < sizes.size() ? ", ...]" : "]");
}

}  // namespace shardplan
