// What the families of ops over images share.
#ifndef SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_
#define SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_

#include <algorithm>
#include <cstdint>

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

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_FAMILIES_SPATIAL_H_
