#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "client/cli/answer_text.h"
#include "client/cli/batching.h"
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
  shardplan infer OP --mesh MESH INPUT... [NAME=VALUE...] [outputs OUTPUT...]
  shardplan infer FILE|-

FILE, or standard input for -, holds one InferSpmdRequest as JSON, or many as
JSON Lines. A request that fails is reported with its line, and the others are
still answered.

An attribute's VALUE is JSON, and a string needs no quotes: axis=-1,
keepdim=true, 'shape=[0,0,32,128]', dtype=float16. `shardplan rules OP` lists
an op's operands and attributes.

The answer follows the given placements, or with --policy=cheapest takes the
least time on the cluster. That and --explain show what must move, and its cost.

Examples:
  shardplan infer matmul --mesh dp=4,tp=8 '64x4096[dp,tp]' '4096x1024[tp,-]'
  shardplan infer sum --mesh 4x8 '64x128[0,1]' axis=-1 keepdim=true
  shardplan infer elu --mesh dp=4 --reverse 64x8 outputs '64x8[dp,-]'
  shardplan infer softmax --mesh tp=8 '64x4096[-,tp]' --explain
  shardplan infer --json requests.jsonl
)";

absl::Status InferOneLine(const Invocation& call, const RequestFlags& flags) {
  ASSIGN_OR_RETURN(const v1::ListRulesResponse rules, call.client.ListRules());
  ASSIGN_OR_RETURN(OneLineRequest line,
                   ReadOneLineRequest(call.arguments, absl::GetFlag(FLAGS_mesh),
                                      absl::GetFlag(FLAGS_reverse), rules));
  RETURN_IF_ERROR(flags.ApplyTo(line.request));
  const auto response = call.client.InferSpmd(line.request);
  if (!response.ok()) return BlameArgument(line, response.status());
  std::cout << (call.json ? ToJson(*response) + "\n"
                          : FormatAnswer(line.request, *response, rules));
  return absl::OkStatus();
}

std::string ErrorJson(const absl::Status& error) {
  v1::BatchInferSpmdResponse::Result result;
  result.mutable_error()->set_code(error.raw_code());
  result.mutable_error()->set_message(Printable(error.message()));
  return ToJson(result);
}

absl::Status InferFile(const Invocation& call, const RequestFlags& flags) {
  if (call.arguments.size() > 1 || absl::GetFlag(FLAGS_reverse)) {
    return absl::InvalidArgumentError(
        "an OP needs --mesh, such as --mesh dp=4,tp=8; without it, infer takes "
        "one FILE and no --reverse");
  }
  const absl::StatusOr<RequestFile> read = RequestFile::Read(call.arguments[0]);
  if (absl::IsNotFound(read.status())) {
    return At("without --mesh, infer reads a file", read.status());
  }
  RETURN_IF_ERROR(read.status());
  const RequestFile& file = *read;
  v1::ListRulesResponse rules;  // Only people's output names operands.
  if (!call.json) {
    ASSIGN_OR_RETURN(rules, call.client.ListRules());
  }

  size_t failures = 0;
  absl::Status last_failure;
  const auto print = [&](size_t index, const v1::InferSpmdRequest& request,
                         const absl::StatusOr<v1::InferSpmdResponse>& outcome) {
    if (!outcome.ok()) {
      ++failures;
      last_failure = outcome.status();
      if (call.json) std::cout << ErrorJson(last_failure) << "\n";
      if (file.size() > 1) ReportError(last_failure);
    } else if (call.json) {
      std::cout << ToJson(*outcome) << "\n";
    } else {
      if (file.size() > 1) std::cout << file.Where(index) << ": ";
      std::cout << FormatAnswer(request, *outcome, rules);
    }
  };
  RETURN_IF_ERROR(InferInBatches(call.client, file, flags, print));
  if (failures == 0 || file.size() == 1) return last_failure;
  return absl::InvalidArgumentError(
      absl::StrCat(failures, " of ", file.size(), " requests failed"));
}

absl::Status Infer(const Invocation& call) {
  if (call.arguments.empty()) {
    return absl::InvalidArgumentError(
        "infer needs an OP or a FILE; see `shardplan infer --help`");
  }
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  return absl::GetFlag(FLAGS_mesh).empty() ? InferFile(call, flags)
                                           : InferOneLine(call, flags);
}

}  // namespace

Command InferCommand() {
  return {.name = "infer",
          .summary = "place an op's inputs and outputs",
          .help = absl::StrCat(kHelp, kTensorHelp),
          .flags = WithLinkFlags({"mesh", "reverse", "policy", "explain",
                                  "flops", "memory_bandwidth"}),
          .run = Infer};
}

}  // namespace shardplan::cli
