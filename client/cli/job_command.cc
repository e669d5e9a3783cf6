#include <filesystem>
#include <optional>
#include <string>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "client/cli/command.h"
#include "client/cli/job_flags.h"
#include "client/cli/job_text.h"
#include "client/cli/json.h"
#include "client/cli/output_flags.h"
#include "client/cli/plan_html.h"
#include "client/cli/quantity.h"
#include "client/cli/request_file.h"
#include "client/cli/terminal.h"
#include "core/base/counted.h"
#include "core/base/status_macros.h"

ABSL_FLAG(std::string, candidate, "",
          "the row to describe and to write, or free (default 1)");
ABSL_FLAG(std::string, write_config, "",
          "also write the trainer's config to this file");
ABSL_FLAG(std::string, write_request, "",
          "also write a request for `shardplan plan` to this file");

namespace shardplan::cli {
namespace {

using Answer = v1::PlanJobResponse;

constexpr char kHelp[] = R"(Usage:
  shardplan job CONFIG --device NAME --devices N --sequence TOKENS --batch SEQUENCES
  shardplan job FILE

CONFIG is a Hugging Face config.json, the folder that holds it, or - for
standard input. FILE holds one PlanJobRequest as JSON, and a flag replaces what
it says. Prints the best layouts, and for the first its time, its memory and the
trainer's config. The flags from --data to --recompute fix a part of the layout,
and the rest is searched. The exit status is 1 if nothing fits. With - for a
file to write, its text takes the place of the summary.

Examples:
  shardplan job config.json --device h100 --devices 64 --sequence 8192 --batch 512
  shardplan job job.json --trainer torchtitan --write_config=-
  shardplan job job.json --tensor 8 --recompute none --html=job.html
  shardplan job job.json --measured 21.5s --measured_layout tensor=8,pipeline=4
)";

std::string ConfigPath(const std::string& argument) {
  std::error_code ignored;
  return argument != "-" && std::filesystem::is_directory(argument, ignored)
             ? (std::filesystem::path(argument) / "config.json").string()
             : argument;
}

// Reads a model's config or else a whole request, and then the flags.
absl::StatusOr<Blamer> ReadJob(const std::string& path,
                               v1::PlanJobRequest& request) {
  ASSIGN_OR_RETURN(RequestFile file,
                   RequestFile::Read(path, RequestFile::Dialect::kPython));
  RETURN_IF_ERROR(file.ParseOnly(*request.mutable_model()));
  const auto& keys = request.model().fields();
  const bool is_config = keys.contains("model_type") || !keys.contains("model");
  if (!is_config) RETURN_IF_ERROR(file.ParseOnly(request));
  RETURN_IF_ERROR(ApplyJobFlags(request));
  return [file = std::move(file), is_config](const absl::Status& error) {
    if (const auto blamed = BlameJobFlag(error, is_config)) return *blamed;
    if (!is_config) return file.Blame(0, error);
    absl::string_view message = error.message();
    return absl::ConsumePrefix(&message, "model.") ||
                   absl::ConsumePrefix(&message, "model: ")
               ? file.Blame(0, {error.code(), message})
               : error;
  };
}

// An index into the candidates, or nothing for the free plan.
using Choice = std::optional<int>;

absl::StatusOr<Choice> ParseChoice() {
  const std::string text = absl::GetFlag(FLAGS_candidate);
  if (text == "free") {
    if (!absl::GetFlag(FLAGS_write_request).empty() &&
        absl::GetFlag(FLAGS_write_config).empty()) {
      return Choice();
    }
    return absl::InvalidArgumentError(
        "--candidate: the free plan has a request but no config, so give "
        "--write_request alone");
  }
  int row = 1;
  if (text.empty() || (absl::SimpleAtoi(text, &row) && row > 0)) {
    return Choice(row - 1);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "--candidate: got '", text, "', but expected a row from 1 on, or free"));
}

absl::Status CheckChoice(Choice choice, const Answer& answer) {
  if (!choice.has_value() && !answer.has_free_plan()) {
    return absl::InvalidArgumentError(
        "--candidate: got free, but there is a free plan only with --trainer "
        "shardplan, if a layout fits and something is left to search");
  }
  if (choice.value_or(0) < answer.candidates_size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "--candidate: got ", choice.value_or(0) + 1, ", but the answer lists ",
      Counted(answer.candidates_size(), "layout"), "; see --limit"));
}

absl::StatusOr<std::string> ConfigOf(const Answer::Candidate& candidate) {
  if (!candidate.fits()) {
    return absl::FailedPreconditionError(
        "--write_config: the layout does not fit; --json has its config all "
        "the same");
  }
  if (candidate.runnable()) return FormatConfig(candidate);
  return absl::FailedPreconditionError(absl::StrCat(
      "--write_config: ",
      absl::StrReplaceAll(absl::StripAsciiWhitespace(candidate.config()),
                          {{"\n# ", " "}, {"# ", ""}})));
}

absl::Status Job(const Invocation& call) {
  if (call.arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "job takes one config.json, or - for standard input; see `shardplan "
        "job --help`");
  }
  const std::string path = ConfigPath(call.arguments[0]);
  ASSIGN_OR_RETURN(const Choice choice, ParseChoice());
  const int shown = choice.value_or(0);
  v1::PlanJobRequest request;
  Answer answer;
  const Output outputs[] = {
      {"html", "the report", [&] { return FormatJobHtml(request, answer); }},
      {"write_config", "the config",
       [&] { return ConfigOf(answer.candidates(shown)); }},
      {"write_request", "the graph", [&] {
         return ToJson(choice ? answer.candidates(shown).request()
                              : answer.free_plan().request()) +
                "\n";
       }}};
  RETURN_IF_ERROR(CheckOutputs(outputs, path, call.json));
  const absl::StatusOr<Blamer> blame = ReadJob(path, request);
  if (absl::IsNotFound(blame.status())) {
    return At("job reads a config.json on this machine", blame.status());
  }
  RETURN_IF_ERROR(blame.status());
  if (!absl::GetFlag(FLAGS_write_request).empty()) {
    request.set_with_requests(true);
  }
  absl::StatusOr<Answer> reply = call.client.PlanJob(request);
  if (absl::IsUnimplemented(reply.status())) {
    return absl::FailedPreconditionError(
        "the server is older than this client; upgrade it");
  }
  if (!reply.ok()) return (*blame)(reply.status());
  answer = *std::move(reply);
  RETURN_IF_ERROR(CheckChoice(choice, answer));
  RETURN_IF_ERROR(WriteOutputs(outputs, [&] {
    return call.json ? ToFullJson(answer) + "\n"
                     : FormatJob(request, answer, shown);
  }));
  if (answer.candidates(0).fits()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      answer.devices_needed() > 0
          ? absl::StrCat("no layout fits; try --devices ",
                         answer.devices_needed())
      : request.layout().ByteSizeLong() > 0
          ? "no layout fits; try fixing less of it"
          : "no layout fits");
}

}  // namespace

Command JobCommand() {
  return {.name = "job",
          .summary = "choose a layout for training a Hugging Face model",
          .help = kHelp,
          .flags = WithJobFlags(
              {"candidate", "write_config", "write_request", "html"}),
          .run = Job};
}

}  // namespace shardplan::cli
