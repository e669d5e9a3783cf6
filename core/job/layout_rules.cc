#include "core/job/layout_rules.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// A degree that is not set is at least 1, and a multiple of that.
int64_t Least(std::optional<int> degree) { return degree.value_or(1); }

absl::Status CheckRanges(const PartialLayout& layout) {
  for (const auto& [field, value] :
       {std::pair("data", layout.data), std::pair("tensor", layout.tensor),
        std::pair("context", layout.context),
        std::pair("pipeline", layout.pipeline),
        std::pair("virtual_stages", layout.virtual_stages),
        std::pair("expert", layout.expert),
        std::pair("expert_tensor", layout.expert_tensor),
        std::pair("micro_batch", layout.micro_batch)}) {
    if (Least(value) >= 1) continue;
    return Invalid(field, ": got ", Least(value),
                   ", but it is 1 or more, or unset to be searched");
  }
  const int zero = layout.zero.value_or(0);
  if (zero >= 0 && zero <= 3) return absl::OkStatus();
  return Invalid("zero: got ", zero, ", but the levels are 0, 1, 2 and 3");
}

absl::Status CheckDevices(const Job& job, const PartialLayout& layout) {
  const int64_t devices = job.hardware.devices;
  int64_t left = devices;
  int set = 0;
  const std::pair<const char*, std::optional<int>> degrees[] = {
      {"tensor", layout.tensor},
      {"context", layout.context},
      {"pipeline", layout.pipeline},
      {"data", layout.data}};
  for (const auto& [field, degree] : degrees) {
    if (!degree) continue;
    const bool is_last = ++set == std::ssize(degrees);
    if (is_last ? left == *degree : left % *degree == 0) {
      left /= *degree;
      continue;
    }
    return Invalid(
        field, ": got ", *degree,
        ", but data * tensor * context * pipeline is the number of devices, "
        "which is ",
        devices,
        left == devices ? ""
                        : absl::StrCat(", and the other degrees leave ", left));
  }
  return absl::OkStatus();
}

absl::Status CheckHeads(const Transformer& model, int64_t tensor) {
  if (model.heads % tensor != 0) {
    return Invalid("tensor: got ", tensor, ", but it must divide the model's ",
                   model.heads, " attention heads");
  }
  if (model.key_value_heads % tensor != 0 &&
      tensor % model.key_value_heads != 0) {
    return Invalid("tensor: got ", tensor, ", but it must divide the model's ",
                   model.key_value_heads,
                   " key and value heads, or be a multiple of them");
  }
  return absl::OkStatus();
}

// They may be cut unevenly, but each device has some.
absl::Status CheckWidths(const Transformer& model, int64_t tensor) {
  const bool has_mlp = absl::c_any_of(
      model.layers, [](const auto& layer) { return !layer.has_experts; });
  for (const auto& [what, size] :
       {std::pair("the vocabulary", model.vocabulary),
        std::pair("the MLP's width", has_mlp ? model.mlp_width : 0),
        std::pair("the shared experts' width", model.experts.shared_width)}) {
    if (size == 0 || tensor <= size) continue;
    return Invalid("tensor: got ", tensor, ", but ", what, " is only ", size);
  }
  return absl::OkStatus();
}

absl::Status CheckSequence(const Job& job, const PartialLayout& layout) {
  const int64_t context = Least(layout.context);
  if (context > 1 && job.sequence_length % (2 * context) != 0) {
    return Invalid("context: got ", context,
                   ", but twice that must divide the sequence_length of ",
                   job.sequence_length,
                   ", since each device takes an early and a late part");
  }
  const int64_t parts = Least(layout.tensor) * context;
  if (layout.sequence_parallel == true && job.sequence_length % parts != 0) {
    return Invalid("sequence_parallel: got true, but tensor * context is ",
                   parts, ", which does not divide the sequence_length of ",
                   job.sequence_length);
  }
  if (job.model.has_experts() && layout.expert_tensor &&
      *layout.expert_tensor < Least(layout.tensor) &&
      job.sequence_length % parts != 0) {
    return Invalid("expert_tensor: got ", *layout.expert_tensor,
                   ", but below tensor, each device routes its own tokens, so "
                   "tensor * context, here ",
                   parts, ", must divide the sequence_length of ",
                   job.sequence_length);
  }
  return absl::OkStatus();
}

absl::Status CheckBatch(const Job& job, const PartialLayout& layout) {
  const int64_t data = Least(layout.data);
  if (job.global_batch % data != 0) {
    return Invalid("data: got ", data,
                   ", but it must divide the global_batch of ",
                   job.global_batch);
  }
  const int64_t share = job.global_batch / data;
  if (share % Least(layout.micro_batch) != 0) {
    return Invalid("micro_batch: got ", Least(layout.micro_batch),
                   ", but data * micro_batch, here ",
                   data * Least(layout.micro_batch),
                   ", must divide the global_batch of ", job.global_batch);
  }
  const int64_t microbatches = share / Least(layout.micro_batch);
  if (layout.data && layout.micro_batch &&
      microbatches > kMaxMicrobatches.value) {
    return PastLimit("micro_batch", microbatches, "microbatches",
                     kMaxMicrobatches);
  }
  if (Least(layout.virtual_stages) > 1 &&
      microbatches % Least(layout.pipeline) != 0) {
    return Invalid("virtual_stages: got ", Least(layout.virtual_stages),
                   ", but interleaving needs the ", microbatches,
                   " microbatches to be a multiple of the pipeline's ",
                   Least(layout.pipeline), " ranks");
  }
  return absl::OkStatus();
}

absl::Status CheckExperts(const Job& job, const PartialLayout& layout) {
  const Transformer::Experts& experts = job.model.experts;
  const int64_t expert = Least(layout.expert);
  const int64_t expert_tensor = Least(layout.expert_tensor);
  const int64_t both = expert * expert_tensor;
  if (both == 1) return absl::OkStatus();
  const auto refuse = [&](bool blames_expert, const auto&... why) {
    return Invalid(blames_expert ? "expert" : "expert_tensor", ": got ",
                   blames_expert ? expert : expert_tensor, ", but ", why...);
  };
  if (!job.model.has_experts()) {
    return refuse(expert > 1, "the model has no experts");
  }
  if (experts.count % expert != 0) {
    return refuse(true, "it must divide the model's ", experts.count,
                  " experts");
  }
  if (experts.width % expert_tensor != 0) {
    return refuse(false, "it must divide an expert's ", experts.width,
                  " hidden units");
  }
  const int64_t stage_devices = job.hardware.devices / Least(layout.pipeline);
  if (stage_devices % both != 0) {
    return refuse(expert > 1, "expert * expert_tensor, here ", both,
                  ", must divide the ", stage_devices, " devices of a stage");
  }
  if (!layout.tensor || !layout.expert_tensor) return absl::OkStatus();
  // Experts take the same devices as the other layers, with other boundaries.
  for (const auto& [theirs, inner] :
       {std::pair("expert_tensor", expert_tensor),
        std::pair("expert * expert_tensor", both)}) {
    for (const auto& [others, outer] :
         {std::pair("tensor", Least(layout.tensor)),
          std::pair("tensor * context",
                    Least(layout.tensor) * Least(layout.context))}) {
      if (std::max(inner, outer) % std::min(inner, outer) == 0) continue;
      return refuse(inner != expert_tensor, theirs, " is ", inner, " and ",
                    others, " is ", outer,
                    ", and one must divide the other to share a mesh");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckStages(int64_t layers, const PartialLayout& layout) {
  const int64_t virtual_stages = Least(layout.virtual_stages);
  if (virtual_stages > 1 && layout.pipeline == 1) {
    return Invalid("virtual_stages: got ", virtual_stages,
                   ", but interleaving needs a pipeline of 2 or more");
  }
  const int64_t chunks = Least(layout.pipeline) * virtual_stages;
  const char* const field = virtual_stages > 1 ? "virtual_stages" : "pipeline";
  if (chunks > kMaxPipelineChunks.value) {
    return PastLimit(field, chunks, "stages", kMaxPipelineChunks);
  }
  if (chunks > layers + 2) {
    return Invalid(field, ": got ", chunks, " stages in all, but the model's ",
                   layers, " layers, its embedding and its head fill at most ",
                   layers + 2);
  }
  const std::vector<int>& counts = layout.stage_layers;
  if (counts.empty()) return absl::OkStatus();
  const int64_t count = std::ssize(counts);
  if (count > kMaxPipelineChunks.value) {
    return PastLimit("stage_layers", count, "stages", kMaxPipelineChunks);
  }
  if (layout.pipeline && layout.virtual_stages ? count != chunks
                                               : count % chunks != 0) {
    return Invalid(
        "stage_layers: got ", count,
        " counts, but there is one for each of the pipeline * "
        "virtual_stages stages, here ",
        layout.pipeline && layout.virtual_stages ? "" : "a multiple of ",
        chunks);
  }
  int64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += counts[i];
    if (counts[i] >= (i == 0 || i == count - 1 ? 0 : 1)) continue;
    return Invalid(Indexed("stage_layers", i), ": got ", counts[i],
                   ", but a stage has 1 layer or more; only the first and the "
                   "last may have 0");
  }
  if (sum == layers) return absl::OkStatus();
  return Invalid("stage_layers: got ", sum,
                 " layers in all, but the model has ", layers);
}

}  // namespace

absl::Status CheckLayout(const Job& job, const PartialLayout& layout) {
  RETURN_IF_ERROR(CheckRanges(layout));
  RETURN_IF_ERROR(CheckHeads(job.model, Least(layout.tensor)));
  RETURN_IF_ERROR(CheckWidths(job.model, Least(layout.tensor)));
  RETURN_IF_ERROR(CheckDevices(job, layout));
  RETURN_IF_ERROR(CheckStages(std::ssize(job.model.layers), layout));
  RETURN_IF_ERROR(CheckSequence(job, layout));
  RETURN_IF_ERROR(CheckBatch(job, layout));
  return CheckExperts(job, layout);
}

PartialLayout Fixed(const Layout& layout) {
  return {layout.data,
          layout.tensor,
          layout.context,
          layout.pipeline,
          layout.virtual_stages,
          layout.stage_layers,
          layout.expert,
          layout.expert_tensor,
          layout.micro_batch,
          layout.zero,
          layout.sequence_parallel,
          layout.recompute};
}

bool LeavesNothingOpen(const Job& job, const PartialLayout& layout) {
  const int64_t left = job.hardware.devices / Least(layout.data) /
                       Least(layout.tensor) / Least(layout.context) /
                       Least(layout.pipeline);
  const auto value = [&](std::optional<int> degree) {
    return degree.value_or(left);
  };
  const int open =
      !layout.data + !layout.tensor + !layout.context + !layout.pipeline;
  return (open <= 1 || left == 1) && layout.micro_batch && layout.zero &&
         layout.recompute &&
         (value(layout.tensor) == 1 || layout.sequence_parallel) &&
         (value(layout.pipeline) == 1 || !layout.stage_layers.empty()) &&
         (!job.model.has_experts() || (layout.expert && layout.expert_tensor));
}

absl::StatusOr<Layout> PlainestLayout(const Job& job,
                                      const PartialLayout& given) {
  RETURN_IF_ERROR(CheckLayout(job, given));
  const int chunks = static_cast<int>(given.stage_layers.size());
  const bool shards_weights = job.trainer.name == Trainer::Name::kTorchtitan;
  Layout layout = {
      .tensor = given.tensor.value_or(1),
      .context = given.context.value_or(1),
      .pipeline = given.pipeline.value_or(
          std::max(1, chunks / given.virtual_stages.value_or(1))),
      .stage_layers = given.stage_layers,
      .expert = given.expert.value_or(1),
      .expert_tensor = given.expert_tensor.value_or(1),
      .micro_batch = given.micro_batch.value_or(1),
      .zero = given.zero.value_or(shards_weights ? 3 : 1),
      .recompute = given.recompute.value_or(LayerRecompute::kNone)};
  layout.virtual_stages =
      given.virtual_stages.value_or(std::max(1, chunks / layout.pipeline));
  layout.data = given.data.value_or(std::max<int64_t>(
      1,
      job.hardware.devices / layout.tensor / layout.context / layout.pipeline));
  layout.sequence_parallel =
      given.sequence_parallel.value_or(layout.tensor > 1);
  RETURN_IF_ERROR(CheckLayout(job, Fixed(layout)));
  if (chunks == 0) {
    layout.stage_layers =
        EvenStageLayers(static_cast<int>(job.model.layers.size()),
                        layout.pipeline * layout.virtual_stages);
  }
  return layout;
}

std::vector<int> EvenStageLayers(int layers, int chunks) {
  std::vector<int> counts(chunks, layers / chunks);
  const int more = layers % chunks;
  const int first = std::max(0, chunks - 1 - more);
  for (int i = 0; i < more; ++i) ++counts[first + i];
  return counts;
}

}  // namespace shardplan
