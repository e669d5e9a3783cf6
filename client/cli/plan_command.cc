#include <iostream>

#include "client/cli/command.h"
#include "client/cli/json.h"
#include "client/cli/plan_text.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "client/cli/status_macros.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {
namespace {

constexpr char kHelp[] = R"(Usage:
  shardplan plan FILE|-

FILE, or standard input for -, holds one PlanGraphRequest as JSON. A flag
replaces what the file says. Prints the step's time, memory and traffic on the
busiest process, and where the inputs and parameters lie. --json prints the
whole plan instead.

Examples:
  shardplan plan examples/mlp.json
  shardplan plan model.json --memory 40GB --links 50GB/s+20us,450GB/s+5us
)";

absl::Status Plan(const Invocation& call) {
  if (call.arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "plan takes one FILE, or - for standard input");
  }
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  v1::PlanGraphRequest request;
  ASSIGN_OR_RETURN(const std::string where,
                   ReadOneRequest(call.arguments[0], request));
  RETURN_IF_ERROR(flags.ApplyTo(request));
  const auto plan = call.client.PlanGraph(request);
  if (!plan.ok()) return At(where, plan.status());
  if (call.json) {
    std::cout << ToJson(*plan) << "\n";
  } else {
    std::cout << FormatPlan(request, *plan);
  }
  return absl::OkStatus();
}

}  // namespace

Command PlanCommand() {
  return {.name = "plan",
          .summary = "place a whole model or its training step",
          .help = kHelp,
          .flags = {"policy", "gap", "memory", "links", "flops",
                    "memory_bandwidth"},
          .run = Plan};
}

}  // namespace shardplan::cli
