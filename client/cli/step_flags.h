// The flags that say how a model's step runs: its microbatches, dtypes,
// pipeline and so on. Each one that is given replaces what the request says.
#ifndef SHARDPLAN_CLIENT_CLI_STEP_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_STEP_FLAGS_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::cli {

// `others`, and then the names of these flags.
std::vector<absl::string_view> WithStepFlags(
    std::vector<absl::string_view> others);

// An error names the flag.
absl::Status ApplyStepFlags(v1::PlanGraphRequest& request);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_STEP_FLAGS_H_
