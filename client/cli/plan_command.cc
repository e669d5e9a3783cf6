#include <string>

#include "client/cli/command.h"
#include "client/cli/json.h"
#include "client/cli/output_flags.h"
#include "client/cli/plan_html.h"
#include "client/cli/plan_text.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "client/cli/step_flags.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr char kHelp[] = R"(Usage:
  shardplan plan FILE|-

FILE, or standard input for -, holds one PlanGraphRequest as JSON. A flag
replaces what the file says. Prints the step's time, memory and traffic on the
busiest process, and where the inputs and parameters lie. --json prints the
whole plan instead. --html=OUT also writes a report for the browser; --html=-
prints it in place of the summary. To turn off what the file turns on, write
the flag as in --recompute=false.

Examples:
  shardplan plan examples/mlp.json --html=plan.html
  shardplan plan model.json --memory 40GB --links 50GB/s+20us,450GB/s+5us
  shardplan plan model.json --microbatches 32 --pipeline pp --recompute
)";

absl::Status Plan(const Invocation& call) {
  if (call.arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "plan takes one FILE, or - for standard input");
  }
  v1::PlanGraphRequest request;
  absl::StatusOr<v1::PlanGraphResponse> plan;
  const Output outputs[] = {
      {"html", "the report", [&] { return FormatPlanHtml(request, *plan); }}};
  RETURN_IF_ERROR(CheckOutputs(outputs, call.arguments[0], call.json));
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  ASSIGN_OR_RETURN(const Blamer blame,
                   ReadOneRequest(call.arguments[0], request));
  RETURN_IF_ERROR(flags.ApplyTo(request));
  RETURN_IF_ERROR(ApplyStepFlags(request));
  plan = call.client.PlanGraph(request);
  if (!plan.ok()) return blame(plan.status());
  if (!plan->has_summary() && !plan->has_pipeline()) {
    return absl::FailedPreconditionError(
        "the server is older than this client; upgrade it");
  }
  return WriteOutputs(outputs, [&] {
    return call.json ? ToJson(*plan) + "\n" : FormatPlan(request, *plan);
  });
}

}  // namespace

Command PlanCommand() {
  return {.name = "plan",
          .summary = "place a whole model or its training step",
          .help = kHelp,
          .flags = WithStepFlags(
              WithLinkFlags({"policy", "gap", "html", "memory", "device_memory",
                             "flops", "memory_bandwidth"})),
          .run = Plan};
}

}  // namespace shardplan::cli
