// Counts in sentences.
#ifndef SHARDPLAN_CORE_BASE_COUNTED_H_
#define SHARDPLAN_CORE_BASE_COUNTED_H_

#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace shardplan {

// "1 layer" and "2 layers". Without `plural`, the noun gains an s.
inline std::string Counted(int64_t count, absl::string_view noun,
                           absl::string_view plural = "") {
  if (count == 1) return absl::StrCat("1 ", noun);
  if (plural.empty()) return absl::StrCat(count, " ", noun, "s");
  return absl::StrCat(count, " ", plural);
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_COUNTED_H_
