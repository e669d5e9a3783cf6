#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "client/cli/command.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/plan_html.h"
#include "client/cli/plan_text.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "client/cli/step_flags.h"
#include "client/cli/terminal.h"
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

absl::Status HtmlError(absl::string_view out, absl::string_view message) {
  return At(absl::StrCat("--html=", out), absl::InvalidArgumentError(message));
}

absl::Status CheckHtmlFlag(const std::string& out, const Invocation& call) {
  if (out == "-" && call.json) {
    return HtmlError(out, "--json takes standard output too; name a file");
  }
  std::error_code either_is_missing;
  if (std::filesystem::equivalent(out, call.arguments[0], either_is_missing)) {
    return HtmlError(out, "the report would replace the request");
  }
  return absl::OkStatus();
}

absl::Status WriteHtml(const std::string& out, const std::string& page) {
  std::ofstream file(out, std::ios::binary);
  if (file << page) file.close();
  if (file) return absl::OkStatus();
  return HtmlError(out, absl::StrCat("cannot write: ", std::strerror(errno)));
}

absl::Status Plan(const Invocation& call) {
  if (call.arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "plan takes one FILE, or - for standard input");
  }
  const std::string html = absl::GetFlag(FLAGS_html);
  RETURN_IF_ERROR(CheckHtmlFlag(html, call));
  ASSIGN_OR_RETURN(const RequestFlags flags, RequestFlags::Parse());
  v1::PlanGraphRequest request;
  ASSIGN_OR_RETURN(const Blamer blame,
                   ReadOneRequest(call.arguments[0], request));
  RETURN_IF_ERROR(flags.ApplyTo(request));
  RETURN_IF_ERROR(ApplyStepFlags(request));
  const auto plan = call.client.PlanGraph(request);
  if (!plan.ok()) return blame(plan.status());
  if (!plan->has_summary() && !plan->has_pipeline()) {
    return absl::FailedPreconditionError(
        "the server is older than this client; upgrade it");
  }
  if (html == "-") {
    std::cout << FormatPlanHtml(request, *plan);
    return absl::OkStatus();
  }
  if (call.json) {
    std::cout << ToJson(*plan) << "\n";
  } else {
    std::cout << FormatPlan(request, *plan);
  }
  // Last, so that a long search is not lost to a mistyped path.
  return html.empty() ? absl::OkStatus()
                      : WriteHtml(html, FormatPlanHtml(request, *plan));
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
