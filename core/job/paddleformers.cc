#include "core/job/paddleformers.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job/config_text.h"
#include "core/job/trainers.h"

namespace shardplan {
namespace {

constexpr char kName[] = "PaddleFormers";

std::string Key(absl::string_view name, const absl::AlphaNum& value) {
  return absl::StrCat(name, ": ", value, "\n");
}

std::string Switch(absl::string_view name, bool on) {
  return Key(name, on ? "true" : "false");
}

// With one data device it drops the sharding that it is asked for.
bool Shards(const Layout& layout) { return layout.zero > 0 && layout.data > 1; }

// Whether it can be told where each stage begins. If not, it counts layers.
bool TakesBoundaries(const Job& job, const Layout& layout) {
  return layout.virtual_stages == 1 && !BuiltByPaddleFleet(job.model);
}

// The pipeline's devices were priced as outermost. In that order, Paddle fails
// to make its groups if a stage has several copies of its divided experts.
bool PutsPipelineFirst(const Layout& layout) {
  return layout.pipeline == 1 || layout.expert == 1 ||
         layout.expert == layout.data * layout.tensor;
}

std::string DegreeKeys(const Layout& layout) {
  // The data degree has no key: it is what the others leave.
  return absl::StrCat(
      Key("hybrid_parallel_topo_order",
          PutsPipelineFirst(layout) ? "pp_first" : "sharding_first"),
      Key("sharding",
          Shards(layout) ? absl::StrCat("stage", layout.zero) : R"("")"),
      Key("sharding_parallel_size", Shards(layout) ? layout.data : 1),
      Key("tensor_model_parallel_size", layout.tensor),
      Switch("sequence_parallel", layout.tensor > 1),
      Key("expert_model_parallel_size", layout.expert),
      Switch("use_expert_parallel", layout.expert > 1),
      Key("pipeline_model_parallel_size", layout.pipeline),
      Key("virtual_pipeline_model_parallel_size", layout.virtual_stages));
}

std::string StageKeys(const Job& job, const Layout& layout) {
  const std::vector<int>& layers = layout.stage_layers;
  if (std::ranges::count(layers, layers.front()) == std::ssize(layers)) {
    return "";
  }
  if (!TakesBoundaries(job, layout)) {
    return Key("num_empty_layers_add_in_tail", layers.front() - layers.back());
  }
  // Where each later stage begins, in a list whose first item is the embedding.
  std::vector<int> starts(layers.size() - 1);
  std::inclusive_scan(layers.begin(), layers.end() - 1, starts.begin(),
                      std::plus(), 1);
  return Key("pp_seg_method",
             absl::StrCat("\"[0, ", absl::StrJoin(starts, ", "), "]\""));
}

std::string MemoryKeys(const Job& job, const Layout& layout) {
  std::string keys = absl::StrCat(
      Key("compute_type", "bf16"), Key("fp16_opt_level", "O2"),
      Switch("amp_master_grad", job.trainer.gradient_dtype == DType::kFloat32));
  if (BuiltByPaddleFleet(job.model)) {
    keys += Switch("fp32_residual_connection", false);
  }
  if (Shards(layout)) keys += Switch("split_param", layout.zero == 1);
  if (Shards(layout) && layout.zero == 1) {
    const bool overlap = job.trainer.overlap_data_parallel;
    keys += Switch(
        layout.pipeline > 1 ? "pp_sharding_comm_overlap" : "stage1_overlap",
        overlap);
    keys += Switch("stage1_allgather_overlap", overlap);
  }
  if (layout.recompute == LayerRecompute::kFull) {
    absl::StrAppend(&keys, Key("recompute_granularity", "full"),
                    Key("recompute_method", "uniform"),
                    Key("recompute_num_layers", 1));
  }
  return keys;
}

std::string StepKeys(const Job& job, const Layout& layout) {
  const Transformer& model = job.model;
  return absl::StrCat(
      Key("max_seq_len", job.sequence_length), Switch("packing", true),
      Key("per_device_train_batch_size", layout.micro_batch),
      Key("gradient_accumulation_steps", job.Microbatches(layout)),
      Key("_attn_implementation",
          model.eager_attention ? "eager" : "flashmask"),
      // Where a config.json is silent, its Llama would tie the head.
      Switch("tie_word_embeddings", model.tied_head),
      // That kernel would replace any other activation.
      Switch("fuse_swiglu",
             job.trainer.fused &&
                 model.activation == Transformer::Activation::kSilu));
}

constexpr char kRunKeys[] = R"(stage: PT
fine_tuning: full
do_train: true
# Set these for your own run. The model's folder has its tokenizer, and a config.json with every
# key: for a missing one, PaddleFormers' default may not be the one that was priced.
model_name_or_path: ./model
continue_training: false
dataset_type: pretrain
input_dir: 1.0 ./data/corpus
output_dir: ./checkpoints
learning_rate: 3.0e-4
max_steps: 1000
eval_steps: 1000
eval_iters: 10
)";

std::string Instructions(const Job& job, const Layout& layout) {
  std::string text = absl::StrCat(
      "Arguments for PaddleFormers 1.2.0. Save them as job.yaml, and run "
      "`paddleformers-cli train job.yaml` on ",
      job.hardware.devices, " devices.");
  if (BuiltByPaddleFleet(job.model) || job.model.latent) {
    text += " This model also needs PaddleFleet, the extra `paddlefleet`.";
  }
  if (layout.expert > 1 && Shards(layout)) {
    text +=
        " Clipping these experts' gradients needs a Paddle with "
        "MuonShardingOptimizer, which 3.3.1 lacks.";
  }
  if (layout.zero == 3 && !job.trainer.overlap_data_parallel) {
    text += " Its stage3 gathers weights ahead, which was not priced.";
  }
  if (OverlapsTensorParallelism(job, layout)) {
    text += " No key gives the overlap of tensor parallelism that was priced.";
  }
  if (job.trainer.fused) {
    text += " No key fuses the rotary embedding or the loss, as was priced.";
  }
  return Comment(text);
}

// It reads the config.json itself, so only a whole model can be missing.
std::string Warning(const Transformer& model) {
  const bool has_llama =
      model.type == "llama" && model.heads * model.head_width == model.hidden;
  const bool has_deepseek = model.latent && model.numerics.rope.factor > 0;
  if (has_llama || has_deepseek || BuiltByPaddleFleet(model)) return "";
  return Comment(absl::StrCat(
      "WARNING: PaddleFormers has no model with the layers of this ",
      model.type, ". This is the layout for one that you add."));
}

std::optional<std::string> WhyNotThisZero(const Job& job,
                                          const Layout& layout) {
  const bool is_plain =
      !job.model.has_experts() && !BuiltByPaddleFleet(job.model);
  if (layout.zero == 2) {
    return "PaddleFormers' stage2 gives each weight's state whole to one "
           "device, so some would hold more than was priced.";
  }
  if (layout.zero == 3 && (layout.tensor > 1 || layout.pipeline > 1 ||
                           layout.data == 1 || !is_plain)) {
    return "PaddleFormers has ZeRO-3 only among several data devices and no "
           "others, and not for Qwen or for a model with experts.";
  }
  if (layout.zero < 3 && job.trainer.gradient_dtype != DType::kFloat32) {
    return "Below ZeRO level 3, PaddleFormers' distributed optimizers need "
           "float32 gradients.";
  }
  if (layout.zero > 0 || layout.data == 1) return std::nullopt;
  if (layout.pipeline > 1) {
    return "At ZeRO level 0, PaddleFormers puts the data devices outside the "
           "pipeline's, and they were priced inside.";
  }
  if (!is_plain) {
    return "PaddleFormers needs ZeRO-1 to divide the batch of Qwen or of a "
           "model with experts.";
  }
  if (job.trainer.overlap_data_parallel) {
    return "At ZeRO level 0, PaddleFormers reduces the gradients after the "
           "backward pass, so trainer.overlap_data_parallel must be false.";
  }
  return std::nullopt;
}

std::optional<std::string> WhyNotTheseStages(const Job& job,
                                             const Layout& layout) {
  if (layout.virtual_stages > 1 &&
      (layout.pipeline == 2 ||
       job.Microbatches(layout) < 2 * int64_t{layout.pipeline})) {
    return "PaddleFormers interleaves 1F1B only on 3 or more ranks, with at "
           "least twice as many microbatches.";
  }
  if (TakesBoundaries(job, layout)) return std::nullopt;
  const std::vector<int> layers = layout.stage_layers.empty()
                                      ? PaddleFormersStageLayers(job, layout)
                                      : layout.stage_layers;
  const bool pads = !BuiltByPaddleFleet(job.model);
  if (!layers.empty() && layers.back() <= layers.front() &&
      std::all_of(layers.begin(), layers.end() - (pads ? 1 : 0),
                  [&](int count) { return count == layers.front(); })) {
    return std::nullopt;
  }
  return pads ? "PaddleFormers needs interleaved stages to have equally many "
                "layers, but for the last, which may have fewer."
              : "PaddleFormers needs Qwen's stages to have equally many "
                "layers.";
}

std::optional<std::string> WhyNotTheseExperts(const Job& job,
                                              const Layout& layout) {
  const int64_t node = job.device.devices_per_node;
  if (!PutsPipelineFirst(layout) && layout.expert % node != 0 &&
      int64_t{layout.data} * layout.tensor * layout.pipeline > node) {
    return "PaddleFormers puts the copies of a stage's experts outside the "
           "pipeline's devices, which has the price of putting them inside "
           "only if each copy takes whole nodes.";
  }
  if (layout.expert_tensor > 1) {
    return "PaddleFormers does not divide an expert's hidden units.";
  }
  if (layout.tensor == 1) return std::nullopt;
  if (layout.expert < layout.tensor) {
    return "PaddleFormers needs an expert degree of at least the tensor "
           "degree.";
  }
  if (job.model.latent && job.model.latent->query_rank == 0) {
    return "PaddleFormers has no sequence parallelism for latent attention "
           "whose q_lora_rank is null.";
  }
  return std::nullopt;
}

}  // namespace

bool BuiltByPaddleFleet(const Transformer& model) {
  return absl::StartsWith(model.type, "qwen");
}

std::vector<int> PaddleFormersStageLayers(const Job& job,
                                          const Layout& layout) {
  if (TakesBoundaries(job, layout)) return {};
  const auto layers = static_cast<int>(job.model.layers.size());
  const int stages = layout.pipeline * layout.virtual_stages;
  // Empty layers fill up the last stage.
  std::vector<int> counts(stages, (layers + stages - 1) / stages);
  counts.back() = layers - counts.front() * (stages - 1);
  if (counts.back() < 0) counts.clear();
  return counts;
}

std::optional<std::string> WhyPaddleFormersCannotRun(const Job& job,
                                                     const Layout& layout) {
  const Transformer& model = job.model;
  // All of these, as only one may be the user's choice and the rest our own.
  std::vector<std::string> whys;
  if (auto why = WhyNotThisZero(job, layout)) whys.push_back(*why);
  if (layout.context > 1) {
    whys.emplace_back("PaddleFormers' own layers have no context parallelism.");
  }
  if (layout.recompute == LayerRecompute::kSelective) {
    whys.emplace_back(
        "PaddleFormers cannot replay every other matmul, which is how "
        "selective recomputation was priced.");
  }
  if (layout.tensor > 1 && !layout.sequence_parallel) {
    whys.emplace_back(
        "Without sequence parallelism, each of PaddleFormers' matmuls reduces "
        "its own input's gradient, which is more traffic than was priced.");
  }
  if (!whys.empty()) return absl::StrJoin(whys, " ");
  if (auto why = WhyNotTheseStages(job, layout)) return why;
  if (model.has_experts()) {
    if (auto why = WhyNotTheseExperts(job, layout)) return why;
  }
  return WhyUnevenWeights(kName, layout.tensor, model);
}

std::string PaddleFormersConfig(const Job& job, const Layout& layout) {
  return absl::StrCat(Instructions(job, layout), Warning(job.model),
                      DegreeKeys(layout), StageKeys(job, layout),
                      MemoryKeys(job, layout), StepKeys(job, layout), kRunKeys);
}

}  // namespace shardplan
