#include "core/job/job_text.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "core/base/counted.h"
#include "core/job/accuracy.h"

namespace shardplan {
namespace {

// As in "Tensor parallelism over 8 devices, within a node: ". With the degrees
// inside it, a group spans a block of `block` neighbouring devices.
std::string Opening(const Job& job, absl::string_view kind, int degree,
                    int64_t block) {
  const int64_t node = job.device.devices_per_node;
  const bool within = job.hardware.devices <= node || node % block == 0;
  return absl::StrCat(kind, " parallelism over ", degree, " devices, ",
                      within ? "within a node: " : "across nodes: ");
}

std::string ZeroText(int zero) {
  constexpr absl::string_view kShared[] = {
      "the optimizer's state and the master weights",
      "the optimizer's state and the gradients",
      "the optimizer's state, the gradients and the weights"};
  if (zero == 0) return "each keeps all of the optimizer's state (no ZeRO)";
  return absl::StrCat("they share out ", kShared[zero - 1], " (ZeRO-", zero,
                      ")");
}

std::string StagesText(const Job& job, const Layout& layout) {
  const auto [least, most] = absl::c_minmax_element(layout.stage_layers);
  return absl::StrCat(
      Counted(job.Microbatches(layout), "microbatch", "microbatches"),
      job.Microbatches(layout) == 1 ? " passes" : " pass", " through ",
      layout.stage_layers.size(), " stages of ",
      *least == *most ? "" : absl::StrCat(*least, " to "),
      Counted(*most, "layer"),
      layout.virtual_stages == 1
          ? ""
          : absl::StrCat(", of which each device interleaves ",
                         layout.virtual_stages));
}

}  // namespace

std::string LayoutText(const Layout& layout) {
  std::string text = absl::StrCat("data ", layout.data);
  for (const auto& [field, degree] :
       {std::pair("tensor", layout.tensor),
        std::pair("context", layout.context),
        std::pair("pipeline", layout.pipeline),
        std::pair("virtual_stages", layout.virtual_stages),
        std::pair("expert", layout.expert),
        std::pair("expert_tensor", layout.expert_tensor)}) {
    if (degree > 1) absl::StrAppend(&text, ", ", field, " ", degree);
  }
  absl::StrAppend(&text, ", micro_batch ", layout.micro_batch, ", zero ",
                  layout.zero,
                  layout.sequence_parallel ? ", sequence parallelism" : "");
  if (layout.recompute == LayerRecompute::kNone) return text;
  return absl::StrCat(
      text,
      layout.recompute == LayerRecompute::kFull ? ", full" : ", selective",
      " recomputation");
}

std::vector<std::string> DescribeLayout(const Job& job, const Layout& layout) {
  const int64_t devices = job.hardware.devices;
  std::vector<std::string> sentences;
  if (layout.data > 1) {
    sentences.push_back(absl::StrCat(
        Opening(job, "Data", layout.data, devices / layout.pipeline),
        "each takes ", Counted(job.global_batch / layout.data, "sequence"),
        ", ", layout.micro_batch, " at a time, and ", ZeroText(layout.zero),
        "."));
  }
  if (layout.tensor > 1) {
    sentences.push_back(absl::StrCat(
        Opening(job, "Tensor", layout.tensor, layout.tensor),
        "they divide each layer's heads and hidden units",
        layout.sequence_parallel ? ", and the sequence between the matmuls."
                                 : "."));
  }
  if (layout.context > 1) {
    sentences.push_back(absl::StrCat(
        Opening(job, "Context", layout.context,
                int64_t{layout.tensor} * layout.context),
        "each takes ", Counted(job.sequence_length / layout.context, "token"),
        " of a sequence",
        layout.data > 1 ? "" : absl::StrCat(", and ", ZeroText(layout.zero)),
        "."));
  }
  if (layout.pipeline > 1) {
    sentences.push_back(
        absl::StrCat(Opening(job, "Pipeline", layout.pipeline, devices),
                     StagesText(job, layout), "."));
  }
  if (const int both = layout.expert * layout.expert_tensor; both > 1) {
    const int64_t experts = job.model.experts.count;
    sentences.push_back(absl::StrCat(
        Opening(job, "Expert", both, both), "each holds ",
        layout.expert_tensor == 1
            ? ""
            : absl::StrCat("1/", layout.expert_tensor, " of "),
        experts / layout.expert, " of a layer's ", experts, " experts."));
  }
  return sentences;
}

std::vector<std::string> Assumptions(const Job& job) {
  constexpr double kGiB = 1 << 30;
  std::vector<std::string> sentences = {
      absl::StrCat("Every weight is trained, in bfloat16, with ",
                   DTypeName(job.trainer.gradient_dtype),
                   " gradients, and with master weights and Adam's state in "
                   "float32."),
      "The model has one head, for the next token, and no extra prediction "
      "heads."};
  if (job.model.has_experts()) {
    sentences.emplace_back(
        "Routing is balanced: every expert gets the same number of tokens.");
  }
  absl::c_copy(job.model.left_out, std::back_inserter(sentences));
  const auto memory = static_cast<double>(job.device.memory_bytes);
  sentences.push_back(absl::StrFormat(
      "Of each device's %.4g GiB, %.3g GiB is kept for the driver, the "
      "communication library and the allocator's fragments.",
      memory / kGiB, (memory - static_cast<double>(MemoryBudget(job))) / kGiB));
  return sentences;
}

}  // namespace shardplan
