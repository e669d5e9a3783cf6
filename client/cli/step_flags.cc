#include "client/cli/step_flags.h"

#include <cstdint>
#include <optional>
#include <string>

#include "absl/flags/flag.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/flags.h"
#include "client/cli/notation.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

ABSL_FLAG(std::string, microbatches, "",
          "how many times a step runs the graph");
ABSL_FLAG(std::optional<bool>, recompute, std::nullopt,
          "let the planner recompute ops to meet the budget");
ABSL_FLAG(std::optional<bool>, overlap, std::nullopt,
          "reshard weights and their gradients while kernels run");
ABSL_FLAG(std::string, master_dtype, "",
          "the dtype in which the optimizer keeps weights");
ABSL_FLAG(std::string, compute_dtype, "",
          "the dtype in which weights are gathered and read");
ABSL_FLAG(std::string, reduce_dtype, "",
          "the dtype in which their gradients are summed");
ABSL_FLAG(std::string, pipeline, "",
          "put stages along this mesh dim, such as pp or 0; or none");
ABSL_FLAG(std::string, virtual_stages, "", "how many chunks each stage runs");
ABSL_FLAG(std::string, chunk_segments, "",
          "how many segments each chunk has, such as 9,8,8,9; or auto");
ABSL_FLAG(std::optional<bool>, fused, std::nullopt,
          "price chains of pointwise ops as one kernel");
ABSL_FLAG(std::optional<bool>, context_parallel, std::nullopt,
          "let causal attention be cut along the sequence");
ABSL_FLAG(std::optional<bool>, expert_parallel, std::nullopt,
          "let tokens reach cut experts by all-to-all");

namespace shardplan::cli {
namespace {

using Request = v1::PlanGraphRequest;

absl::StatusOr<int32_t> ParseCount(absl::string_view text) {
  int32_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count > 0) return count;
  return absl::InvalidArgumentError(absl::StrCat(
      "got '", text, "', but expected a whole number from 1 to ", INT32_MAX));
}

// What a request must have before a flag can be set in it.
enum class Needs : uint8_t { kNothing, kTraining, kPipeline };

struct StepFlag {
  absl::string_view name;
  Needs needs;
  // `text` is the flag's value, and is not empty.
  absl::Status (*set)(const std::string& text, Request& request);
};

absl::Status SetMicrobatches(const std::string& text, Request& request) {
  ASSIGN_OR_RETURN(const int32_t count, ParseCount(text));
  request.mutable_training()->set_microbatches(count);
  return absl::OkStatus();
}

absl::Status SetPipeline(const std::string& text, Request& request) {
  if (text == "none") {
    request.mutable_training()->clear_pipeline();
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const int32_t dim,
                   ParseMeshDim(text, request.process_mesh()));
  request.mutable_training()->mutable_pipeline()->set_mesh_dim(dim);
  return absl::OkStatus();
}

absl::Status SetVirtualStages(const std::string& text, Request& request) {
  ASSIGN_OR_RETURN(const int32_t count, ParseCount(text));
  request.mutable_training()->mutable_pipeline()->set_virtual_stages(count);
  return absl::OkStatus();
}

absl::Status SetChunkSegments(const std::string& text, Request& request) {
  Request::Pipeline& pipeline = *request.mutable_training()->mutable_pipeline();
  pipeline.clear_chunk_segments();
  if (text == "auto") return absl::OkStatus();
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    ASSIGN_OR_RETURN(const int32_t count, ParseCount(item));
    pipeline.add_chunk_segments(count);
  }
  return absl::OkStatus();
}

template <void (Request::*kSet)(bool)>
absl::Status SetSwitch(const std::string& text, Request& request) {
  (request.*kSet)(text == "true");
  return absl::OkStatus();
}

template <void (Request::Training::*kSet)(bool)>
absl::Status SetTrainingSwitch(const std::string& text, Request& request) {
  (request.mutable_training()->*kSet)(text == "true");
  return absl::OkStatus();
}

template <std::string* (Request::Training::*kField)()>
absl::Status SetDtype(const std::string& text, Request& request) {
  *(request.mutable_training()->*kField)() = text;
  return absl::OkStatus();
}

// In the order in which they are applied.
constexpr StepFlag kFlags[] = {
    {"microbatches", Needs::kTraining, SetMicrobatches},
    {"recompute", Needs::kTraining,
     SetTrainingSwitch<&Request::Training::set_recompute>},
    {"overlap", Needs::kTraining,
     SetTrainingSwitch<&Request::Training::set_overlap>},
    {"master_dtype", Needs::kTraining,
     SetDtype<&Request::Training::mutable_master_dtype>},
    {"compute_dtype", Needs::kTraining,
     SetDtype<&Request::Training::mutable_compute_dtype>},
    {"reduce_dtype", Needs::kTraining,
     SetDtype<&Request::Training::mutable_reduce_dtype>},
    {"pipeline", Needs::kTraining, SetPipeline},
    {"virtual_stages", Needs::kPipeline, SetVirtualStages},
    {"chunk_segments", Needs::kPipeline, SetChunkSegments},
    {"fused", Needs::kNothing, SetSwitch<&Request::set_fused>},
    {"context_parallel", Needs::kNothing,
     SetSwitch<&Request::set_context_parallel>},
    {"expert_parallel", Needs::kNothing,
     SetSwitch<&Request::set_expert_parallel>},
};

absl::Status Apply(const StepFlag& flag, const std::string& text,
                   Request& request) {
  if (flag.needs != Needs::kNothing && !request.has_training()) {
    return absl::InvalidArgumentError(
        "needs a training step, but the request has no \"training\"");
  }
  if (flag.needs == Needs::kPipeline && !request.training().has_pipeline()) {
    return absl::InvalidArgumentError(
        "needs a pipeline; name its mesh dim with --pipeline");
  }
  return flag.set(text, request);
}

}  // namespace

std::vector<absl::string_view> WithStepFlags(
    std::vector<absl::string_view> others) {
  others.reserve(others.size() + std::size(kFlags));
  for (const StepFlag& flag : kFlags) others.push_back(flag.name);
  return others;
}

absl::Status ApplyStepFlags(Request& request) {
  for (const StepFlag& flag : kFlags) {
    const std::string text = FlagText(flag.name);
    if (text.empty()) continue;
    if (const absl::Status status = Apply(flag, text, request); !status.ok()) {
      return At(absl::StrCat("--", flag.name), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace shardplan::cli
