#include "core/base/stop.h"

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardplan {

absl::Status WorkMeter::Poll() {
  if (spent_ > limit_.value) {
    return absl::ResourceExhaustedError(absl::StrCat(
        field_, ": got a search that needs more work than ", limit_.name,
        ", which is ", limit_.value, "; use a mesh with fewer dims"));
  }
  RETURN_IF_ERROR(stop_.Check());
  next_poll_ = spent_ + kUnitsPerPoll;
  return absl::OkStatus();
}

}  // namespace shardplan
