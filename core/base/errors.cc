#include "core/base/errors.h"

#include <limits>

#include "absl/strings/escaping.h"

namespace shardplan {

std::string Quote(absl::string_view text) {
  // gRPC clients drop a status whose message passes 8 KiB.
  constexpr size_t kMaxQuotedBytes = 64;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMaxQuotedBytes)),
                      text.size() > kMaxQuotedBytes ? "...'" : "'");
}

std::string Indexed(absl::string_view name, int64_t index) {
  return absl::StrCat(name, "[", index, "]");
}

absl::Status Within(absl::string_view parent, const absl::Status& error) {
  if (error.ok()) return error;
  return absl::Status(error.code(), absl::StrCat(parent, ".", error.message()));
}

absl::Status PastLimit(absl::string_view field, int64_t actual,
                       absl::string_view unit, const Limit& limit,
                       absl::StatusCode code) {
  const bool saturated = actual == std::numeric_limits<int64_t>::max();
  return absl::Status(
      code, absl::StrCat(field, ": got ", saturated ? "at least " : "", actual,
                         " ", unit, ", but ", limit.name, " is ", limit.value));
}

}  // namespace shardplan
