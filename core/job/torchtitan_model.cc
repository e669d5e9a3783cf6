#include "core/job/torchtitan_model.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "core/job/config_text.h"

namespace shardplan {
namespace {

enum class Family : uint8_t { kLlama, kQwen, kDeepSeek };

// What its flavors differ in. An MLP is each expert, if there are any.
struct Sizes {
  int64_t layers, hidden, vocabulary, heads, key_value_heads, head_width;
  int64_t mlp_width;
  bool tied_head = false;
  int64_t experts = 0, chosen = 0;

  bool operator==(const Sizes&) const = default;
};

struct Flavor {
  Family family;
  absl::string_view name;
  Sizes sizes;
};

// DeepSeek's are always written out, having many more sizes.
constexpr Flavor kFlavors[] = {
    {Family::kLlama, "8B", {32, 4096, 128256, 32, 8, 128, 14336}},
    {Family::kLlama, "70B", {80, 8192, 128256, 64, 8, 128, 28672}},
    {Family::kLlama, "405B", {126, 16384, 128256, 128, 8, 128, 53248}},
    {Family::kLlama, "1B", {16, 2048, 128256, 32, 8, 64, 8192, true}},
    {Family::kLlama, "3B", {28, 3072, 128256, 24, 8, 128, 8192, true}},
    {Family::kQwen, "8B", {36, 4096, 151936, 32, 8, 128, 12288}},
    {Family::kQwen, "14B", {40, 5120, 151936, 40, 8, 128, 17408}},
    {Family::kQwen, "32B", {64, 5120, 151936, 64, 8, 128, 25600}},
    {Family::kQwen, "0.6B", {28, 1024, 151936, 16, 8, 128, 3072, true}},
    {Family::kQwen, "1.7B", {28, 2048, 151936, 16, 8, 128, 6144, true}},
    {Family::kQwen, "4B", {36, 2560, 151936, 32, 8, 128, 9728, true}},
    {Family::kQwen,
     "30B-A3B",
     {48, 2048, 151936, 32, 4, 128, 768, false, 128, 8}},
    {Family::kQwen,
     "235B-A22B",
     {94, 4096, 151936, 64, 4, 128, 1536, false, 128, 8}},
    {Family::kDeepSeek, "671B", {}}};

// Qwen3's layers stand in for others, without their norms of heads.
std::optional<Family> FamilyOf(const Job& job) {
  const Transformer& model = job.model;
  const auto has_experts = &Transformer::Layer::has_experts;
  if (model.norm != Transformer::Norm::kRms || model.norms_results ||
      model.activation != Transformer::Activation::kSilu || model.mlp_bias ||
      model.attention_output_bias || AnyLayerSlides(job)) {
    return std::nullopt;
  }
  if (model.latent) {
    if (model.tied_head || model.experts.shared_width == 0) return std::nullopt;
    return Family::kDeepSeek;
  }
  if (model.has_experts() && !std::ranges::all_of(model.layers, has_experts)) {
    return std::nullopt;
  }
  return model.norms_heads || model.has_experts() ||
                 model.query_key_value_bias ||
                 model.heads * model.head_width != model.hidden
             ? Family::kQwen
             : Family::kLlama;
}

// The flavor with the model's sizes, or else the family's first that is tied
// as it is, and whether it has them.
std::pair<absl::string_view, bool> FlavorFor(const Job& job, Family family) {
  const Transformer& model = job.model;
  const Sizes sizes = {
      std::ssize(model.layers),
      model.hidden,
      model.vocabulary,
      model.heads,
      model.key_value_heads,
      model.head_width,
      model.has_experts() ? model.experts.width : model.mlp_width,
      model.tied_head,
      model.experts.count,
      model.experts.chosen};
  const int64_t longest = family == Family::kLlama ? 131072 : 40960;
  absl::string_view first;
  for (const Flavor& flavor : kFlavors) {
    if (flavor.family != family || flavor.sizes.tied_head != model.tied_head) {
      continue;
    }
    if (flavor.sizes == sizes && job.sequence_length <= longest) {
      return {flavor.name, true};
    }
    if (first.empty()) first = flavor.name;
  }
  return {first, false};
}

std::string Bool(bool value) { return value ? "True" : "False"; }

// The call that builds the layers.
std::string Layers(const Job& job, Family family, absl::string_view attention) {
  const Transformer& model = job.model;
  const auto& [count, chosen, width, shared_width] = model.experts;
  std::vector<std::string> arguments;
  const auto add = [&](absl::string_view name, const auto& value) {
    arguments.push_back(absl::StrCat(name, "=", value, ","));
  };
  add("n_layers", model.layers.size());
  add("dim", model.hidden);
  add("n_heads", model.heads);
  if (const auto& latent = model.latent) {
    const Transformer::Numerics::Router& router = model.numerics.router;
    add("q_lora_rank", latent->query_rank);
    add("kv_lora_rank", latent->key_value_rank);
    add("qk_nope_head_dim", model.head_width - model.rotary_width);
    add("qk_rope_head_dim", model.rotary_width);
    add("v_head_dim", latent->value_width);
    add("mscale", Number(model.numerics.rope.mscale_all_dim));
    add("norm_eps", Number(model.numerics.norm_epsilon));
    add("n_dense_layers", std::ranges::count(model.layers, false,
                                             &Transformer::Layer::has_experts));
    add("dense_hidden_dim", model.mlp_width);
    add("num_shared_experts", shared_width / width);
    add("router_top_k", chosen);
    add("router_score_func", "flavors.Sigmoid.Config()");
    add("router_route_norm", Bool(router.normalizes));
    add("router_route_scale", Number(router.scale));
    if (router.chosen_groups < router.groups) {
      add("router_num_expert_groups", router.groups);
      add("router_num_limited_groups", router.chosen_groups);
    }
    add("aux_loss_coeff", "1e-3");
  } else {
    add("n_kv_heads", model.key_value_heads);
    if (family == Family::kQwen) add("head_dim", model.head_width);
    model.has_experts() ? add("top_k", chosen)
                        : add("hidden_dim", model.mlp_width);
  }
  if (model.has_experts()) {
    add("num_experts", count);
    add("moe_hidden_dim", width);
    add("enable_ep", "parallelism.expert_parallel_degree > 1");
  }
  add("enable_sp", "parallelism.enable_sequence_parallel");
  add("attn_backend", absl::StrCat("\"", attention, "\""));
  add("rope", "model.layers[0].attention.rope");
  const char* builder = family == Family::kLlama      ? "llama3"
                        : family == Family::kDeepSeek ? "dsv3"
                        : model.has_experts()         ? "qwen3_moe"
                                                      : "qwen3";
  return absl::StrCat("    model.layers = flavors._build_", builder,
                      "_layers(\n", Wrap("        ", arguments), "    )\n");
}

std::string Resized(const Job& job, Family family, absl::string_view flavor,
                    absl::string_view attention) {
  const Transformer& model = job.model;
  return absl::StrCat(
      absl::Substitute(
          R"(    model = flavors.build_model_config("$0", parallelism=parallelism)
    model.max_context_length = $1
    model.dim = model.norm.normalized_shape = $2
    model.tok_embeddings.embedding_dim = model.lm_head.in_features = $2
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = $3
)",
          flavor, job.sequence_length, model.hidden, model.vocabulary),
      family == Family::kQwen ? ""
                              : "    model.lm_head.param_init = "
                                "flavors._output_linear_init(model.dim)\n",
      Layers(job, family, attention));
}

// The arguments that scale its rotary embedding, if it has that scaling.
std::optional<std::string> RopeScaling(const Transformer& model,
                                       Family family) {
  const Transformer::Numerics::Rope& rope = model.numerics.rope;
  if (rope.type == "default") return R"(scaling="none")";
  const int64_t length = std::llround(rope.original_max_position_embeddings);
  if (rope.factor == 0 || length == 0) return std::nullopt;
  if (rope.type == "llama3" && family == Family::kLlama) {
    return absl::StrCat(
        R"(scaling="llama", scaling_factor=)", Number(rope.factor),
        ", low_freq_factor=", Number(rope.low_freq_factor),
        ",\n            high_freq_factor=", Number(rope.high_freq_factor),
        ", original_max_position_embeddings=", length);
  }
  // It scales the scores, and never the rotation.
  if (rope.type == "yarn" && family == Family::kDeepSeek && rope.mscale > 0 &&
      rope.mscale == rope.mscale_all_dim) {
    return absl::StrCat(R"(scaling="yarn", rope_factor=)", Number(rope.factor),
                        ", beta_fast=", Number(rope.beta_fast),
                        ", beta_slow=", Number(rope.beta_slow),
                        ", original_seq_len=", length);
  }
  return std::nullopt;
}

// A flavor's own values may differ from the config's.
std::string Adjustments(const Job& job, Family family,
                        absl::string_view scaling) {
  const Transformer& model = job.model;
  const std::string epsilon = Number(model.numerics.norm_epsilon);
  std::string text =
      absl::Substitute(R"(    model.norm.eps = $0
    for layer in model.layers:
        layer.attention_norm.eps = layer.ffn_norm.eps = $0
        layer.attention.rope = dataclasses.replace(
            layer.attention.rope, dim=$1, max_context_length=$2, theta=$3,
            $4,
        )
)",
                       epsilon, model.rotary_width, job.sequence_length,
                       Number(model.numerics.rope.theta), scaling);
  if (family != Family::kQwen) return text;
  absl::StrAppend(&text, "        layer.attention.qk_norm",
                  model.norms_heads ? ".eps = " + epsilon : " = None", "\n");
  if (model.query_key_value_bias) {
    text += "        layer.attention.qkv_linear.wqkv.bias = True\n";
  }
  if (model.has_experts() && !model.numerics.router.normalizes) {
    text += "        layer.feed_forward.router.route_norm = False\n";
  }
  return text;
}

}  // namespace

std::optional<TorchtitanModel> DescribeToTorchtitan(
    const Job& job, absl::string_view attention) {
  const std::optional<Family> family = FamilyOf(job);
  if (!family) return std::nullopt;
  const auto [flavor, same_sizes] = FlavorFor(job, *family);
  TorchtitanModel described = {
      .imports = absl::StrCat("from torchtitan.models.",
                              family == Family::kLlama  ? "llama3"
                              : family == Family::kQwen ? "qwen3"
                                                        : "deepseek_v3",
                              " import flavors\n"),
      .statements = same_sizes ? absl::Substitute(
                                     R"(    model = flavors.build_model_config(
        "$0", parallelism=parallelism, seq_len=$1, attn_backend="$2"
    )
)",
                                     flavor, job.sequence_length, attention)
                               : Resized(job, *family, flavor, attention)};
  const std::optional<std::string> scaling = RopeScaling(job.model, *family);
  described.statements +=
      Adjustments(job, *family, scaling.value_or(R"(scaling="none")"));
  if (!scaling) described.lacking.push_back(RopeScalingText(job.model));
  if (job.model.attention_dropout > 0) {
    described.lacking.emplace_back("its attention_dropout");
  }
  return described;
}

}  // namespace shardplan
