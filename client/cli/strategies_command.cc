#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "client/cli/answer_text.h"
#include "client/cli/command.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/one_line_request.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr absl::string_view kHelp = R"(Usage:
  shardplan strategies OP --mesh MESH INPUT... [NAME=VALUE...] [outputs ...]
  shardplan strategies FILE|-

Takes an op as `shardplan infer` does, and lists its 10 cheapest strategies,
each with what must move and what it costs. FILE, or standard input for -, holds
one ListStrategiesRequest as JSON, with its own limit. --policy or --explain
adds infer's answer, to compare with the list.

Examples:
  shardplan strategies matmul --mesh dp=4,tp=8 '8192x4096[dp,-]' 4096x4096
  shardplan strategies softmax --mesh 8 '64x4096[-,0]' --limit 0 --explain
)";

constexpr int kOneLineLimit = 10;

absl::Status Strategies(const Invocation& call) {
  const std::string mesh = absl::GetFlag(FLAGS_mesh);
  const bool reverse = absl::GetFlag(FLAGS_reverse);
  if (call.arguments.empty()) {
    return absl::InvalidArgumentError(
        "strategies needs an OP or a FILE; see `shardplan strategies --help`");
  }
  if (mesh.empty() && reverse) {
    return absl::InvalidArgumentError(
        "--reverse needs --mesh: a FILE states its own direction");
  }
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  ASSIGN_OR_RETURN(const v1::ListRulesResponse rules, call.client.ListRules());

  v1::ListStrategiesRequest request;
  OneLineRequest line;
  Blamer blame = [&line](const absl::Status& error) {
    return BlameArgument(line, error);
  };
  if (mesh.empty()) {
    ASSIGN_OR_RETURN(blame,
                     ReadWithoutMesh("strategies", call.arguments, request));
  } else {
    ASSIGN_OR_RETURN(line,
                     ReadOneLineRequest(call.arguments, mesh, reverse, rules));
    *request.mutable_request() = line.request;
    request.set_limit(kOneLineLimit);
  }
  RETURN_IF_ERROR(flags.ApplyTo(request));

  const auto response = call.client.ListStrategies(request);
  if (!response.ok()) return blame(response.status());
  std::cout << (call.json
                    ? ToJson(*response) + "\n"
                    : FormatStrategies(request.request(), *response, rules));
  return absl::OkStatus();
}

}  // namespace

Command StrategiesCommand() {
  return {.name = "strategies",
          .summary = "list the ways to run an op, cheapest first",
          .help = absl::StrCat(kHelp, kTensorHelp),
          .flags = WithLinkFlags({"mesh", "reverse", "limit", "policy",
                                  "explain", "flops", "memory_bandwidth"}),
          .run = Strategies};
}

}  // namespace shardplan::cli
