// Flags such as --html=OUT, which name a file to write, or - for standard
// output in place of the summary.
#ifndef SHARDPLAN_CLIENT_CLI_OUTPUT_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_OUTPUT_FLAGS_H_

#include <functional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardplan::cli {

struct Output {
  absl::string_view flag;
  absl::string_view what;  // As in "the report".
  // Called only if the flag is given.
  std::function<absl::StatusOr<std::string>()> text;
};

// Refuses an output that would replace the file `input`, or another output.
absl::Status CheckOutputs(absl::Span<const Output> outputs,
                          const std::string& input, bool json);

// Prints `summary` unless an output takes its place. The files come last, so
// that a long search is not lost to a mistyped path.
absl::Status WriteOutputs(absl::Span<const Output> outputs,
                          absl::FunctionRef<std::string()> summary);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_OUTPUT_FLAGS_H_
