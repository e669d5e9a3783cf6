#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "client/cli/answer_text.h"
#include "client/cli/command.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr absl::string_view kHelp = R"(Usage:
  shardplan reshard --mesh MESH TENSOR TARGET
  shardplan reshard FILE|-

Prints the steps, with the bytes and time of the busiest process. TARGET is a
placement such as '[-,dp]', with or without the tensor's shape before it. FILE,
or standard input for -, holds one PlanReshardRequest as JSON.

Examples:
  shardplan reshard --mesh dp=4,tp=8 '4096x4096[dp,-] sum(tp)' '[-,dp]'
  shardplan reshard --mesh 4x8 '4096 sum(0,1)' '[-]' --links 50GB/s,450GB/s
)";

// Fills in `request`, and returns where it came from.
absl::StatusOr<Blamer> ReadRequest(absl::Span<const std::string> arguments,
                                   v1::PlanReshardRequest& request) {
  const std::string mesh_text = absl::GetFlag(FLAGS_mesh);
  if (mesh_text.empty()) return ReadWithoutMesh("reshard", arguments, request);
  if (arguments.size() != 2) {
    return absl::InvalidArgumentError(
        "reshard takes a TENSOR and a TARGET with --mesh, or one FILE");
  }
  v1::ProcessMesh& mesh = *request.mutable_process_mesh();
  ASSIGN_OR_RETURN(mesh, ParseMesh(mesh_text));
  ASSIGN_OR_RETURN(*request.mutable_tensor(), ParseTensor(arguments[0], mesh));
  ASSIGN_OR_RETURN(*request.mutable_target(),
                   ParsePlacement(arguments[1], request.tensor(), mesh));
  return BlameArguments(
      absl::StrCat("'", arguments[0], "' to '", arguments[1], "'"));
}

absl::Status Reshard(const Invocation& call) {
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  v1::PlanReshardRequest request;
  ASSIGN_OR_RETURN(const Blamer blame, ReadRequest(call.arguments, request));
  RETURN_IF_ERROR(flags.ApplyTo(request));
  const auto response = call.client.PlanReshard(request);
  if (!response.ok()) return blame(response.status());
  std::cout << (call.json ? ToJson(*response) + "\n"
                          : FormatReshard(request, response->reshard()));
  return absl::OkStatus();
}

}  // namespace

Command ReshardCommand() {
  return {.name = "reshard",
          .summary = "find the cheapest way from one placement to another",
          .help = absl::StrCat(kHelp, kTensorHelp),
          .flags = WithLinkFlags({"mesh"}),
          .run = Reshard};
}

}  // namespace shardplan::cli
