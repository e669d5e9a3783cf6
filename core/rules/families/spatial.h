// What the families of ops over images share.
#ifndef SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_
#define SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_

#include <algorithm>
#include <cstdint>

#include "absl/numeric/int128.h"
#include "core/rules/op_call.h"

namespace shardplan {

// Checks an attribute with a value per spatial dim, or `spare` values.
inline absl::Status CheckPerDim(const OpCall& call, absl::string_view name,
                                size_t dims, size_t spare, int64_t least) {
  constexpr int64_t kMost = int64_t{1} << 40;  // Keeps the arithmetic in range.
  const auto values = call.attrs.Ints(name);
  const auto fits = [least](int64_t v) { return least <= v && v <= kMost; };
  if ((values.size() == dims || values.size() == spare) &&
      std::all_of(values.begin(), values.end(), fits)) {
    return absl::OkStatus();
  }
  return call.BadInts(name, "values from ", least, " to 2^40 for ", dims,
                      " spatial dims");
}

// Paddle also gives ops over volumes the formats of images.
inline AttrSpec DataFormat(const char* preset) {
  return Str("data_format", preset)
      .OneOf({"NCHW", "NHWC", "NCDHW", "NDHWC", "AnyLayout"});
}

inline bool HasChannelsLast(const OpCall& call) {
  return call.attrs.Has("data_format") &&
         call.attrs.Str("data_format").back() == 'C';
}

inline AttrSpec PaddingAlgorithm() {
  return Str("padding_algorithm", "EXPLICIT")
      .OneOf({"EXPLICIT", "SAME", "VALID"});
}

// What is added to both ends of spatial dim `dim` of `dims` together. The
// attributes must have been checked.
inline absl::int128 TotalPadding(const OpCall& call, size_t dims, size_t dim,
                                 int64_t size, int64_t kernel) {
  const absl::string_view algorithm = call.attrs.Has("padding_algorithm")
                                          ? call.attrs.Str("padding_algorithm")
                                          : "";
  if (algorithm == "VALID") return 0;
  if (algorithm == "SAME") {
    const absl::int128 stride = call.attrs.Ints("strides")[dim];
    const absl::int128 steps = (size + stride - 1) / stride;
    return std::max<absl::int128>((steps - 1) * stride + kernel - size, 0);
  }
  const auto paddings = call.attrs.Ints("paddings");
  return paddings.size() == dims ? 2 * paddings[dim]
                                 : paddings[2 * dim] + paddings[2 * dim + 1];
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_
