#include "core/job/megatron.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/job/config_text.h"
#include "core/job/megatron_model.h"
#include "core/job/trainers.h"

namespace shardplan {
namespace {

constexpr char kName[] = "Megatron-LM";

// E is the embedding, t a layer and L the loss, as in "Et*3|t*4|L". In a long
// one, equal stages are counted, as in "(t*4|)*14".
std::string LayoutString(const std::vector<int>& layers) {
  constexpr size_t kMostSpelledOut = 16;
  const size_t last = layers.size() - 1;
  std::string text = "E";
  for (size_t first = 0, end = 1; first <= last; first = end++) {
    while (layers.size() > kMostSpelledOut && first > 0 && end < last &&
           layers[end] == layers[first]) {
      ++end;
    }
    const int count = layers[first];
    const std::string stage = absl::StrCat(
        count > 0 ? "t" : "", count > 1 ? absl::StrCat("*", count) : "",
        first < last ? "|" : "L");
    text +=
        end - first > 1 ? absl::StrCat("(", stage, ")*", end - first) : stage;
  }
  return text;
}

// Left to itself, it takes the tokenizer's size, which may be less.
int64_t PaddedVocabulary(const Transformer& model, const Layout& layout) {
  if (model.vocabulary % (8 * int64_t{layout.tensor}) == 0) {
    return model.vocabulary;
  }
  const int64_t multiple = 128 * int64_t{layout.tensor};
  return (model.vocabulary + multiple - 1) / multiple * multiple;
}

Flags BatchFlags(const Job& job, const Layout& layout) {
  Flags flags;
  flags.Add("seq-length", job.sequence_length);
  flags.Add("global-batch-size", job.global_batch);
  flags.Add("micro-batch-size", layout.micro_batch);
  flags.Add("bf16");
  if (job.trainer.gradient_dtype != DType::kFloat32) {
    flags.Add("grad-reduce-in-bf16");
  }
  return flags;
}

Flags DegreeFlags(const Job& job, const Layout& layout) {
  Flags flags;
  flags.Add("tensor-model-parallel-size", layout.tensor);
  if (layout.tensor > 1 && layout.sequence_parallel) {
    flags.Add("sequence-parallel");
    if (OverlapsTensorParallelism(job, layout)) flags.Add("tp-comm-overlap");
  }
  flags.Add("context-parallel-size", layout.context);
  if (layout.context > 1) {
    // A ring sends as much as a gather, beside the kernels, but has no windows.
    flags.Add("cp-comm-type", AnyLayerSlides(job) ? "all_gather" : "p2p");
  }
  flags.Add("pipeline-model-parallel-size", layout.pipeline);
  const std::vector<int>& layers = layout.stage_layers;
  if (std::ranges::count(layers, layers.front()) != std::ssize(layers)) {
    flags.Add("pipeline-model-parallel-layout", "'", LayoutString(layers), "'");
  } else if (layout.virtual_stages > 1) {
    flags.Add("num-virtual-stages-per-pipeline-rank", layout.virtual_stages);
  }
  if (job.model.has_experts()) {
    flags.Add("expert-model-parallel-size", layout.expert);
    flags.Add("expert-tensor-parallel-size", layout.expert_tensor);
    flags.Add("moe-token-dispatcher-type", "alltoall");
    flags.Add("moe-grouped-gemm");
  }
  return flags;
}

Flags MemoryFlags(const Job& job, const Layout& layout) {
  Flags flags;
  if (layout.zero > 0) flags.Add("use-distributed-optimizer");
  if (layout.zero > 1) {
    flags.Add("use-megatron-fsdp");
    flags.Add("data-parallel-sharding-strategy",
              layout.zero == 2 ? "optim_grads" : "optim_grads_params");
    const char* dtype =
        job.trainer.gradient_dtype == DType::kFloat32 ? "fp32" : "bf16";
    flags.Add("megatron-fsdp-main-grads-dtype", dtype);
    flags.Add("megatron-fsdp-grad-comm-dtype", dtype);
    flags.Add("ckpt-format", "fsdp_dtensor");
    // Or each device would first build all the weights that it shares.
    if (layout.zero == 3) flags.Add("init-model-with-meta-device");
  }
  if (job.trainer.overlap_data_parallel) {
    flags.Add("overlap-grad-reduce");
    if (layout.zero > 0) flags.Add("overlap-param-gather");
  } else if (layout.virtual_stages > 1 && layout.pipeline > 2) {
    // Two ranks can interleave only with this overlap.
    flags.Add("no-overlap-p2p-communication");
  }
  if (layout.recompute == LayerRecompute::kSelective) {
    flags.Add("recompute-granularity", "selective");
  } else if (layout.recompute == LayerRecompute::kFull) {
    flags.Add("recompute-granularity", "full");
    flags.Add("recompute-method", "uniform");
    flags.Add("recompute-num-layers", 1);
  }
  return flags;
}

Flags FusionFlags(const Job& job) {
  Flags flags;
  if (job.trainer.fused) {
    flags.Add("cross-entropy-loss-fusion");
    if (job.model.has_experts()) flags.Add("moe-permute-fusion");
    return flags;
  }
  for (const char* kernel :
       {"bias-dropout", "bias-gelu", "bias-swiglu", "masked-softmax", "rope"}) {
    flags.Add(absl::StrCat("no-", kernel, "-fusion"));
  }
  flags.Add("disable-jit-fuser");
  return flags;
}

std::string Instructions(const Job& job, const Layout& layout) {
  std::string text = absl::StrCat(
      "Flags for pretrain_gpt.py of Megatron-LM 0.21.0, with Transformer "
      "Engine, on ",
      job.hardware.devices,
      " devices. Paste them into a shell array, and add your data, tokenizer, "
      "learning rate",
      job.model.has_experts() ? ", --moe-aux-loss-coeff" : "",
      " and --train-iters.");
  if (layout.zero > 1) {
    text += " Leave CUDA_DEVICE_MAX_CONNECTIONS unset.";
    if (!job.trainer.overlap_data_parallel) {
      text += " Megatron-FSDP overlaps its traffic, which was not priced.";
    }
  } else if (layout.tensor > 1 || layout.context > 1) {
    text += " Set CUDA_DEVICE_MAX_CONNECTIONS=1 in the environment.";
  }
  return Comment(text);
}

}  // namespace

std::optional<std::string> WhyMegatronCannotRun(const Job& job,
                                                const Layout& layout) {
  const Transformer& model = job.model;
  if (layout.context > 1 && model.eager_attention) {
    return "Megatron-LM has context parallelism only with fused attention.";
  }
  if (layout.zero == 2 && layout.pipeline > 1) {
    return "Megatron-FSDP would reduce the gradients after every microbatch, "
           "and not once as a pipeline does and as was priced. ZeRO level 1 "
           "has this price.";
  }
  if (layout.tensor == 1) return std::nullopt;
  if (model.has_experts() && !layout.sequence_parallel) {
    return "Megatron-LM trains experts beside tensor parallelism only with "
           "sequence parallelism.";
  }
  if (auto why = WhyUnevenMlp(kName, layout.tensor, model)) return why;
  return WhyUneven(kName, layout.tensor,
                   (model.heads + 2 * model.key_value_heads) * model.head_width,
                   "elements of a token's queries, keys and values");
}

std::string MegatronConfig(const Job& job, const Layout& layout) {
  MegatronModel model = DescribeToMegatron(job);
  model.flags.Add("padded-vocab-size", PaddedVocabulary(job.model, layout));
  return absl::StrCat(Instructions(job, layout),
                      DifferenceComment(job.model, std::move(model.lacking)),
                      Wrap("", DegreeFlags(job, layout)),
                      Wrap("", MemoryFlags(job, layout)),
                      Wrap("", BatchFlags(job, layout)),
                      Wrap("", FusionFlags(job)), Wrap("", model.flags));
}

}  // namespace shardplan
