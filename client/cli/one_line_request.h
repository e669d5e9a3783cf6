// An InferSpmd request written as command-line arguments.
#ifndef SHARDPLAN_CLIENT_CLI_ONE_LINE_REQUEST_H_
#define SHARDPLAN_CLIENT_CLI_ONE_LINE_REQUEST_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::cli {

struct OneLineRequest {
  v1::InferSpmdRequest request;
  // The arguments that the operands came from.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

// Parses OP INPUT... [outputs OUTPUT...], with NAME=VALUE attributes anywhere
// after OP. `arguments` is not empty.
absl::StatusOr<OneLineRequest> ParseOneLineRequest(
    absl::Span<const std::string> arguments, const v1::ProcessMesh& mesh);

// The request that `arguments` state with the values of --mesh and --reverse. A
// lone number stands for a list where the op's rule takes one.
absl::StatusOr<OneLineRequest> ReadOneLineRequest(
    absl::Span<const std::string> arguments, absl::string_view mesh_text,
    bool reverse, const v1::ListRulesResponse& rules);

// Puts the argument before a server error that starts with an operand's field,
// as "inputs[1].shape: ..." or "request.inputs[1].shape: ..." does.
absl::Status BlameArgument(const OneLineRequest& line,
                           const absl::Status& error);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_ONE_LINE_REQUEST_H_
