#include "client/cli/job_flags.h"

#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/cli/field_text.h"
#include "client/cli/flags.h"
#include "client/cli/request_flags.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

ABSL_FLAG(std::string, sequence, "", "the tokens in one sequence");
ABSL_FLAG(std::string, batch, "", "the sequences in one optimizer step");
ABSL_FLAG(std::string, trainer, "",
          "megatron (the default), torchtitan, paddleformers or shardplan");
ABSL_FLAG(std::optional<bool>, overlap_data_parallel, std::nullopt,
          "gather weights and reduce gradients while kernels run");
ABSL_FLAG(std::optional<bool>, overlap_tensor_parallel, std::nullopt,
          "run tensor parallelism's collectives beside their matmuls");
ABSL_FLAG(std::string, gradient_dtype, "",
          "how gradients are summed: float32 or bfloat16");
ABSL_FLAG(std::string, data, "", "how many devices divide the batch");
ABSL_FLAG(std::string, tensor, "",
          "how many divide each layer's heads and hidden units");
ABSL_FLAG(std::string, context, "", "how many divide each sequence");
ABSL_FLAG(std::string, job_pipeline, "", "how many divide the layers");
ABSL_FLAG(std::string, job_virtual_stages, "",
          "how many stages each of those runs, interleaved");
ABSL_FLAG(std::string, stage_layers, "",
          "how many layers each stage has, such as 19,21,21,19");
ABSL_FLAG(std::string, expert, "", "how many devices divide the experts");
ABSL_FLAG(std::string, expert_tensor, "",
          "how many more divide each expert's hidden units");
ABSL_FLAG(std::string, micro_batch, "",
          "how many sequences a device takes at a time");
ABSL_FLAG(std::string, zero, "", "the ZeRO level, from 0 to 3");
ABSL_FLAG(std::optional<bool>, sequence_parallel, std::nullopt,
          "divide the sequence between tensor-parallel matmuls");
ABSL_FLAG(std::string, job_recompute, "", "none, selective or full");
ABSL_FLAG(std::string, measured, "",
          "scale all times to agree with a step that took, say, 21.5s");
ABSL_FLAG(std::string, measured_layout, "",
          "that step's layout, such as tensor=8,pipeline=4,recompute=full");
ABSL_FLAG(std::string, sustained, "",
          "replace fitted constants, as in network_share=0.5");
ABSL_FLAG(std::string, job_limit, "", "how many layouts to list (default 5)");

namespace shardplan::cli {
namespace {

struct JobFlag {
  absl::string_view name;
  absl::string_view field;
};

constexpr JobFlag kFlags[] = {
    {"device", "hardware.device"},
    {"devices", "hardware.devices"},
    {"sequence", "sequence_length"},
    {"batch", "global_batch"},
    {"trainer", "trainer.name"},
    {"overlap_data_parallel", "trainer.overlap_data_parallel"},
    {"overlap_tensor_parallel", "trainer.overlap_tensor_parallel"},
    {"gradient_dtype", "trainer.gradient_dtype"},
    {"fused", "trainer.fused"},
    {"data", "layout.data"},
    {"tensor", "layout.tensor"},
    {"context", "layout.context"},
    {"job_pipeline", "layout.pipeline"},
    {"job_virtual_stages", "layout.virtual_stages"},
    {"stage_layers", "layout.stage_layers"},
    {"expert", "layout.expert"},
    {"expert_tensor", "layout.expert_tensor"},
    {"micro_batch", "layout.micro_batch"},
    {"zero", "layout.zero"},
    {"sequence_parallel", "layout.sequence_parallel"},
    {"job_recompute", "layout.recompute"},
    {"devices_per_node", "hardware.devices_per_node"},
    {"device_memory", "hardware.memory_bytes"},
    {"memory_bandwidth", "hardware.memory_bytes_per_second"},
    {"flops", "hardware.flops_per_second"},
    {"node_bandwidth", "hardware.node_bytes_per_second"},
    {"network_bandwidth", "hardware.network_bytes_per_second"},
    {"measured", "measured.step_seconds"},
    {"measured_layout", "measured.layout"},
    {"sustained", "sustained"},
    {"job_limit", "limit"},
};

absl::Status CheckRequired(const v1::PlanJobRequest& request) {
  std::vector<absl::string_view> missing;
  for (const auto& [example, is_set] :
       {std::pair("--device h100", !request.hardware().device().empty()),
        {"--devices 64", request.hardware().devices() != 0},
        {"--sequence 8192",
         request.sequence_length() != 0 || !FlagText("sequence").empty()},
        {"--batch 512",
         request.global_batch() != 0 || !FlagText("batch").empty()},
        {"--measured 21.5s", !request.has_measured() ||
                                 request.measured().step_seconds() != 0 ||
                                 !FlagText("measured").empty()}}) {
    if (!is_set) missing.emplace_back(example);
  }
  if (missing.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("job needs more flags, as in ",
                                                 absl::StrJoin(missing, " ")));
}

}  // namespace

std::vector<absl::string_view> WithJobFlags(
    const std::vector<absl::string_view>& others) {
  std::vector<absl::string_view> names;
  for (const JobFlag& flag : kFlags) names.push_back(flag.name);
  names.insert(names.end(), others.begin(), others.end());
  return names;
}

absl::Status ApplyJobFlags(v1::PlanJobRequest& request) {
  ASSIGN_OR_RETURN(const RequestFlags hardware_flags, RequestFlags::Parse());
  hardware_flags.ApplyTo(*request.mutable_hardware());
  for (const JobFlag& flag : kFlags) {
    const std::string text = FlagText(flag.name);
    if (text.empty() || absl::StartsWith(flag.field, "hardware.")) continue;
    const absl::Status status = SetField(flag.field, text, request);
    if (!status.ok()) return At(AsTyped(flag.name), status);
  }
  return CheckRequired(request);
}

std::optional<absl::Status> BlameJobFlag(const absl::Status& error,
                                         bool only_source) {
  const absl::string_view message = error.message();
  const absl::string_view subject = message.substr(0, message.find(": "));
  std::optional<std::string> blamed;
  std::vector<std::pair<absl::string_view, std::string>> mentions;
  for (const JobFlag& flag : kFlags) {
    if (!only_source && FlagText(flag.name).empty()) continue;
    const std::string typed = AsTyped(flag.name);
    // A plain word, such as "limit", may be no field in a sentence.
    if (flag.field.find_first_of("._") != flag.field.npos) {
      mentions.emplace_back(flag.field, typed);
    }
    if (!absl::StartsWith(subject, flag.field)) continue;
    const absl::string_view rest = subject.substr(flag.field.size());
    if (rest.empty() || rest[0] == '[') blamed = absl::StrCat(typed, rest);
    if (absl::StartsWith(rest, ".")) {
      blamed = absl::StrCat(typed, ": ", rest.substr(1));
    }
  }
  if (!blamed.has_value() && (!only_source || subject != "layout")) return {};
  return absl::Status(
      error.code(),
      absl::StrCat(
          blamed.value_or("layout"),
          absl::StrReplaceAll(message.substr(subject.size()), mentions)));
}

}  // namespace shardplan::cli
