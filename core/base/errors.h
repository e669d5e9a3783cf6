// Errors read "<field>: got <actual>, but <expected>".
#ifndef SHARDPLAN_CORE_BASE_ERRORS_H_
#define SHARDPLAN_CORE_BASE_ERRORS_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "core/base/limits.h"

namespace shardplan {

// Cold and out of line, so that checks cost the hot path only their test.
template <typename... Pieces>
[[gnu::cold, gnu::noinline]] absl::Status Invalid(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// A caller's text made fit for a message: quoted, short and printable ASCII.
std::string Quote(absl::string_view text);

// "name[index]".
std::string Indexed(absl::string_view name, int64_t index);

// Turns an error about "field" into one about "parent.field".
absl::Status Within(absl::string_view parent, const absl::Status& error);

// The error for `actual` of `unit` (such as "dims") in `field`.
absl::Status PastLimit(
    absl::string_view field, int64_t actual, absl::string_view unit,
    const Limit& limit,
    absl::StatusCode code = absl::StatusCode::kInvalidArgument);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_ERRORS_H_
