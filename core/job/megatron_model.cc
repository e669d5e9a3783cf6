#include "core/job/megatron_model.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/job/config_text.h"

namespace shardplan {
namespace {

// Megatron-LM's list of a bit for each layer, as in '([0]*3+[1]*58)'.
template <typename Predicate>
std::string LayerPattern(const Transformer& model, Predicate has) {
  std::vector<int> bits;
  bits.reserve(model.layers.size());
  for (const Transformer::Layer& layer : model.layers) {
    bits.push_back(has(layer) ? 1 : 0);
  }
  size_t period = 1;
  while (bits.size() % period != 0 ||
         !std::equal(bits.begin() + period, bits.end(), bits.begin())) {
    ++period;
  }
  std::vector<std::string> runs;
  for (size_t first = 0, end = 0; first < period; first = end) {
    while (end < period && bits[end] == bits[first]) ++end;
    runs.push_back(absl::StrCat("[", bits[first], "]*", end - first));
  }
  const size_t repeats = bits.size() / period;
  return absl::StrCat("'(", absl::StrJoin(runs, "+"), ")",
                      repeats > 1 ? absl::StrCat("*", repeats) : "", "'");
}

class Describer {
 public:
  explicit Describer(const Job& job)
      : job_(job), model_(job.model), numerics_(job.model.numerics) {}

  MegatronModel Describe() && {
    Trunk();
    Attention();
    Windows();
    Positions();
    Mlp();
    Biases();
    if (model_.has_experts()) Experts();
    return {std::move(flags_), std::move(lacking_)};
  }

 private:
  void LacksIf(bool lacks, std::string what) {
    if (lacks) lacking_.push_back(std::move(what));
  }

  void Trunk() {
    flags_.Add("num-layers", model_.layers.size());
    flags_.Add("hidden-size", model_.hidden);
    flags_.Add("vocab-size", model_.vocabulary);
    if (!model_.tied_head) flags_.Add("untie-embeddings-and-output-weights");
    flags_.Add("normalization", model_.norm == Transformer::Norm::kRms
                                    ? "RMSNorm"
                                    : "LayerNorm");
    flags_.Add("norm-epsilon", Number(numerics_.norm_epsilon));
    if (model_.type == "nemotron" || model_.type == "gemma2") {
      flags_.Add("apply-layernorm-1p");
    }
    flags_.Add("hidden-dropout", Number(model_.residual_dropout));
    LacksIf(model_.embedding_dropout != model_.residual_dropout,
            "the embedding's own dropout rate");
    LacksIf(model_.scales_embedding, "the embedding's scale");
    LacksIf(model_.norms_results, "the norms after attention and the MLP");
    LacksIf(model_.caps_logits, "the cap on the logits");
  }

  void Attention() {
    flags_.Add("num-attention-heads", model_.heads);
    if (const auto& latent = model_.latent) {
      flags_.Add("multi-latent-attention");
      if (latent->query_rank > 0) flags_.Add("q-lora-rank", latent->query_rank);
      LacksIf(latent->query_rank == 0,
              "a projection of the queries without a norm of its own");
      flags_.Add("kv-lora-rank", latent->key_value_rank);
      flags_.Add("qk-head-dim", model_.head_width - model_.rotary_width);
      flags_.Add("qk-pos-emb-head-dim", model_.rotary_width);
      flags_.Add("v-head-dim", latent->value_width);
      flags_.Add("kv-channels", latent->value_width);
      // transformers does not give these norms the config's epsilon.
      flags_.Add("attention-latent-norm-epsilon", "1e-06");
    } else {
      flags_.Add("kv-channels", model_.head_width);
      if (model_.key_value_heads != model_.heads) {
        flags_.Add("group-query-attention");
        flags_.Add("num-query-groups", model_.key_value_heads);
      }
    }
    if (model_.norms_heads || model_.latent) flags_.Add("qk-layernorm");
    if (model_.caps_scores) {
      flags_.Add("attn-logit-softcapping", Number(numerics_.score_cap));
    }
    flags_.Add("attention-dropout", Number(model_.attention_dropout));
    if (model_.eager_attention) flags_.Add("attention-backend", "unfused");
  }

  void Windows() {
    const auto slides = [this](const Transformer::Layer& layer) {
      return Slides(job_, layer);
    };
    const auto first = std::ranges::find_if(model_.layers, slides);
    if (first == model_.layers.end()) return;
    // The keys before and after the query's own.
    flags_.Add("window-size", first->window - 1, ",0");
    if (!std::ranges::all_of(model_.layers, slides)) {
      flags_.Add("window-attn-skip-freq", LayerPattern(model_, slides));
    }
  }

  void Positions() {
    const bool learned = model_.learned_positions > 0;
    flags_.Add("max-position-embeddings",
               learned ? model_.learned_positions : job_.sequence_length);
    if (model_.rotary_width == 0) {
      flags_.Add("position-embedding-type",
                 learned ? "learned_absolute" : "none");
      return;
    }
    const Transformer::Numerics::Rope& rope = numerics_.rope;
    flags_.Add("position-embedding-type", "rope");
    flags_.Add("rotary-base", std::llround(rope.theta));
    LacksIf(rope.theta != std::round(rope.theta), "rope_theta's fraction");
    if (!model_.latent && model_.rotary_width < model_.head_width) {
      // It rounds the product down, so a third must not fall short.
      const double share = static_cast<double>(model_.rotary_width) /
                           static_cast<double>(model_.head_width);
      flags_.Add("rotary-percent", Number(std::ceil(share * 1e6) / 1e6));
    }
    if (model_.latent && rope.type == "yarn" && rope.factor > 0 &&
        rope.original_max_position_embeddings > 0 && rope.beta_fast == 32 &&
        rope.beta_slow == 1) {
      flags_.Add("rope-type", "yarn");
      flags_.Add("rotary-scaling-factor", Number(rope.factor));
      flags_.Add("original-max-position-embeddings",
                 std::llround(rope.original_max_position_embeddings));
      flags_.Add("mscale", Number(rope.mscale > 0 ? rope.mscale : 1));
      flags_.Add("mscale-all-dim", Number(rope.mscale_all_dim));
    } else if (!model_.latent && rope.type == "llama3" &&
               rope.low_freq_factor == 1 && rope.high_freq_factor == 4 &&
               rope.original_max_position_embeddings == 8192) {
      flags_.Add("use-rope-scaling");
      flags_.Add("rope-scaling-factor", Number(rope.factor));
    } else {
      LacksIf(rope.type != "default", RopeScalingText(model_));
      if (!model_.latent) return;
      flags_.Add("rope-type", "rope");
      if (job_.trainer.fused) flags_.Add("no-rope-fusion");  // Only YaRN's is.
    }
  }

  // Where it lacks the activation, the flags keep the MLP's shape.
  void Mlp() {
    using enum Transformer::Activation;
    const std::string& name = numerics_.activation;
    flags_.Add("ffn-hidden-size", model_.mlp_width);
    bool has_it = true;
    if (model_.gated_mlp && model_.activation == kGelu) {
      flags_.Add("quick-geglu");
      has_it = name == "quick_gelu";
    } else if (model_.gated_mlp) {
      flags_.Add("swiglu");
      has_it = model_.activation == kSilu;
    } else if (model_.activation == kSquaredRelu) {
      flags_.Add("squared-relu");
      if (job_.trainer.fused) flags_.Add("no-bias-gelu-fusion");
    } else {
      has_it = absl::StartsWith(name, "gelu") && name != "gelu_10";
    }
    LacksIf(!has_it, "the activation " + name);
  }

  // It has biases everywhere, nowhere, or on queries, keys and values alone.
  void Biases() {
    const bool on_inputs = model_.query_key_value_bias && !model_.latent;
    if (on_inputs && model_.attention_output_bias && model_.mlp_bias) return;
    flags_.Add("disable-bias-linear");
    if (on_inputs) flags_.Add("add-qkv-bias");
    LacksIf(model_.query_key_value_bias && model_.latent,
            "the biases of the latent vectors");
    LacksIf(model_.attention_output_bias, "the bias of attention's output");
    LacksIf(model_.mlp_bias, "the MLP's biases");
  }

  void Experts() {
    const auto& [count, chosen, width, shared_width] = model_.experts;
    const Transformer::Numerics::Router& router = numerics_.router;
    flags_.Add("num-experts", count);
    flags_.Add("moe-router-topk", chosen);
    flags_.Add("moe-ffn-hidden-size", width);
    if (shared_width > 0) {
      flags_.Add("moe-shared-expert-intermediate-size", shared_width);
    }
    const auto has_experts = std::mem_fn(&Transformer::Layer::has_experts);
    if (!std::ranges::all_of(model_.layers, has_experts)) {
      flags_.Add("moe-layer-freq", LayerPattern(model_, has_experts));
    }
    flags_.Add("moe-router-dtype", "fp32");
    // It scales the weights of two or more experts to a sum of 1, unless a
    // softmax comes first. It never scales the weight of only one.
    const bool sigmoid = router.groups > 0;
    const bool normalizes = chosen > 1 && (sigmoid || router.normalizes);
    LacksIf(normalizes != router.normalizes, "its norm_topk_prob");
    if (!sigmoid) {
      if (!normalizes) flags_.Add("moe-router-pre-softmax");
      return;
    }
    flags_.Add("moe-router-score-function", "sigmoid");
    flags_.Add("moe-router-enable-expert-bias");
    flags_.Add("moe-router-topk-scaling-factor", Number(router.scale));
    if (router.chosen_groups >= router.groups) return;
    if (count % router.groups != 0) return LacksIf(true, "its n_group");
    flags_.Add("moe-router-num-groups", router.groups);
    flags_.Add("moe-router-group-topk", router.chosen_groups);
  }

  const Job& job_;
  const Transformer& model_;
  const Transformer::Numerics& numerics_;
  Flags flags_;
  std::vector<std::string> lacking_;
};

}  // namespace

MegatronModel DescribeToMegatron(const Job& job) {
  return Describer(job).Describe();
}

}  // namespace shardplan
