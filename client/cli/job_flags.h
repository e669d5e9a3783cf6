// The flags that state a job. Each one that is given replaces what the request
// says.
#ifndef SHARDPLAN_CLIENT_CLI_JOB_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_JOB_FLAGS_H_

#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "shardplan/v1/job.pb.h"

namespace shardplan::cli {

// The names of these flags, and then `others`.
std::vector<absl::string_view> WithJobFlags(
    const std::vector<absl::string_view>& others);

// An error names the flag, or the required ones that are missing.
absl::Status ApplyJobFlags(v1::PlanJobRequest& request);

// The server's `error`, with flags in place of the fields that it names. Unless
// flags are the `only_source` of those, it names just the flags that are given.
// Nothing if the error is not about such a field.
std::optional<absl::Status> BlameJobFlag(const absl::Status& error,
                                         bool only_source);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_JOB_FLAGS_H_
