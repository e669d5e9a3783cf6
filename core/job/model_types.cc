#include "core/job/model_types.h"

#include <string>
#include <utility>

namespace shardplan {
namespace {

using Keys = std::vector<ConfigKey>;
using Norm = Transformer::Norm;

constexpr std::monostate kNull;

struct Sizes {
  double vocabulary, hidden, mlp_width, layers, heads;
};

// A type's own keys, and then those that all types read.
Keys WithCommon(const Sizes& sizes, Keys keys) {
  keys.insert(keys.end(), {{"vocab_size", sizes.vocabulary},
                           {"hidden_size", sizes.hidden},
                           {"intermediate_size", sizes.mlp_width},
                           {"num_hidden_layers", sizes.layers},
                           {"num_attention_heads", sizes.heads},
                           {"hidden_act", "silu"},
                           {"tie_word_embeddings", false},
                           {"attention_dropout", 0.0},
                           {"attn_implementation", kNull},
                           {"_attn_implementation", kNull},
                           {"architectures", kNull},
                           {"is_causal", true},
                           {"gradient_checkpointing", kNull},
                           {"output_attentions", kNull}});
  return keys;
}

Keys QwenKeys(Keys keys) {
  keys.insert(keys.end(), {{"num_key_value_heads", 32.0},
                           {"use_sliding_window", false},
                           {"sliding_window", 4096.0},
                           {"max_window_layers", 28.0},
                           {"layer_types", kNull}});
  return WithCommon({151936, 4096, 22016, 32, 32}, std::move(keys));
}

ModelType Llama() {
  return {.fixed = {.type = "llama"},
          .keys = WithCommon({32000, 4096, 11008, 32, 32},
                             {{"num_key_value_heads", kNull},
                              {"head_dim", kNull},
                              {"attention_bias", false},
                              {"mlp_bias", false}}),
          .heads_divide_hidden = true};
}

// Given layer_types, transformers builds Ministral, which is otherwise alike.
ModelType Mistral() {
  return {.fixed = {.type = "mistral"},
          .keys = WithCommon({32000, 4096, 14336, 32, 32},
                             {{"num_key_value_heads", 8.0},
                              {"head_dim", kNull},
                              {"sliding_window", 4096.0},
                              {"layer_types", kNull}})};
}

ModelType Qwen2() {
  return {.fixed = {.type = "qwen2", .query_key_value_bias = true},
          .keys = QwenKeys({{"head_dim", kNull}})};
}

ModelType Qwen3() {
  return {.fixed = {.type = "qwen3", .norms_heads = true},
          .keys = QwenKeys({{"head_dim", 128.0}, {"attention_bias", false}})};
}

ModelType Gemma2() {
  return {.fixed = {.type = "gemma2",
                    .scales_embedding = true,
                    .norms_results = true},
          .keys = WithCommon(
              {256000, 2304, 9216, 26, 8},
              {{"num_key_value_heads", 4.0},
               {"head_dim", 256.0},
               {"hidden_act", "gelu_pytorch_tanh", {"hidden_activation"}},
               {"tie_word_embeddings", true},
               {"attention_bias", false},
               {"sliding_window", 4096.0},
               {"layer_types", kNull},
               {"final_logit_softcapping", 30.0},
               {"attn_logit_softcapping", 50.0},
               {"use_bidirectional_attention", kNull}}),
          .heads_divide_hidden = true,
          .window_period = 2};
}

ModelType Nemotron() {
  return {
      .fixed = {.type = "nemotron", .norm = Norm::kLayer, .gated_mlp = false},
      .keys = WithCommon({256000, 6144, 24576, 32, 48},
                         {{"num_key_value_heads", kNull},
                          {"head_dim", kNull},
                          {"hidden_act", "relu2"},
                          {"attention_bias", false},
                          {"mlp_bias", false},
                          {"partial_rotary_factor",
                           0.5,
                           {"rope_scaling.partial_rotary_factor",
                            "rope_parameters.partial_rotary_factor",
                            "partial_rotary_factor"}}})};
}

ModelType Gpt2() {
  return {
      .fixed = {.type = "gpt2",
                .norm = Norm::kLayer,
                .query_key_value_bias = true,
                .attention_output_bias = true,
                .gated_mlp = false,
                .mlp_bias = true},
      .keys = WithCommon(
          {.vocabulary = 50257},
          {{"hidden_size", 768.0, {"hidden_size", "n_embd"}},
           {"intermediate_size", kNull, {"n_inner"}},
           {"num_hidden_layers", 12.0, {"num_hidden_layers", "n_layer"}},
           {"num_attention_heads", 12.0, {"num_attention_heads", "n_head"}},
           {"n_positions", 1024.0, {"max_position_embeddings", "n_positions"}},
           {"hidden_act", "gelu_new", {"activation_function"}},
           {"tie_word_embeddings", true},
           {"attention_dropout", 0.1, {"attn_pdrop"}},
           {"resid_pdrop", 0.1},
           {"embd_pdrop", 0.1},
           {"add_cross_attention", false},
           {"reorder_and_upcast_attn", false}}),
      .heads_divide_hidden = true};
}

ModelType Mixtral() {
  return {.fixed = {.type = "mixtral"},
          .keys = WithCommon(
              {32000, 4096, 14336, 32, 32},
              {{"num_key_value_heads", 8.0},
               {"head_dim", kNull},
               {"sliding_window", kNull},
               {"num_experts", 8.0, {"num_experts", "num_local_experts"}},
               {"num_experts_per_tok", 2.0},
               {"moe_intermediate_size", 14336.0, {"intermediate_size"}},
               {"output_router_logits", false},
               {"router_jitter_noise", 0.0}})};
}

ModelType Qwen3Moe() {
  return {.fixed = {.type = "qwen3_moe", .norms_heads = true},
          .keys = WithCommon(
              {151936, 2048, 6144, 24, 32},
              {{"num_key_value_heads", 4.0},
               {"head_dim", kNull},
               {"attention_bias", false},
               {"use_sliding_window", false},
               {"sliding_window", 4096.0},
               {"num_experts", 128.0, {"num_local_experts", "num_experts"}},
               {"num_experts_per_tok", 8.0},
               {"moe_intermediate_size", 768.0},
               {"decoder_sparse_step", 1.0},
               {"mlp_only_layers", kNull},
               {"output_router_logits", false}})};
}

// Its keys and values have all the heads, whatever num_key_value_heads says.
ModelType DeepseekV3() {
  return {
      .fixed = {.type = "deepseek_v3"},
      .keys = WithCommon(
          {129280, 7168, 18432, 61, 128},
          {{"attention_bias", false},
           {"q_lora_rank", 1536.0},
           {"kv_lora_rank", 512.0},
           {"qk_rope_head_dim", 64.0},
           {"qk_nope_head_dim", 128.0},
           {"v_head_dim", 128.0},
           {"num_experts", 256.0, {"num_local_experts", "n_routed_experts"}},
           {"num_experts_per_tok", 8.0},
           {"moe_intermediate_size", 2048.0},
           {"n_shared_experts", 1.0},
           {"first_k_dense_replace", 3.0},
           {"output_router_logits", false},
           {"num_mtp_layers",
            1.0,
            {"num_nextn_predict_layers", "num_mtp_layers"}}})};
}

}  // namespace

const std::vector<ModelType>& ModelTypes() {
  static const auto* const kTypes = new std::vector<ModelType>{
      Llama(),    Mistral(), Qwen2(),   Qwen3(),    Gemma2(),
      Nemotron(), Gpt2(),    Mixtral(), Qwen3Moe(), DeepseekV3()};
  return *kTypes;
}

}  // namespace shardplan
