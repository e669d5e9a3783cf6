// Turning a call away because the server is full. Unlike an error about a fixed
// limit, a refusal says nothing of the request, and is worth retrying.
#ifndef SHARDPLAN_SERVER_CAPACITY_REFUSAL_H_
#define SHARDPLAN_SERVER_CAPACITY_REFUSAL_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace shardplan::server {

// What can be full, as the metrics name it.
inline constexpr char kQueueFull[] = "queue";
inline constexpr char kMemoryFull[] = "memory";
inline constexpr char kUploadsFull[] = "upload";

inline constexpr char kReasonPayload[] = "shardplan/refusal";

template <typename... Pieces>
absl::Status Refusal(absl::string_view reason, const Pieces&... what_is_full) {
  absl::Status status = absl::UnavailableError(absl::StrCat(
      "the server is overloaded: ", what_is_full..., "; try again later"));
  status.SetPayload(kReasonPayload, absl::Cord(reason));
  return status;
}

// Empty unless `status` is a refusal.
inline std::string ReasonOf(const absl::Status& status) {
  return std::string(status.GetPayload(kReasonPayload).value_or(absl::Cord()));
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_REFUSAL_H_
