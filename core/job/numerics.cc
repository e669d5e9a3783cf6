#include "core/job/numerics.h"

#include <string>
#include <vector>

#include "core/base/status_macros.h"
#include "core/job/config_reader.h"

namespace shardplan {
namespace {

using Numerics = Transformer::Numerics;

constexpr double kMost = 1e15;

ConfigKey EpsilonKey(absl::string_view type) {
  if (type == "gpt2") return {"epsilon", 1e-5, {"layer_norm_epsilon"}};
  if (type == "nemotron") return {"epsilon", 1e-5, {"norm_eps"}};
  return {"epsilon", type == "mixtral" ? 1e-5 : 1e-6, {"rms_norm_eps"}};
}

// transformers prefers rope_scaling, the older name, to rope_parameters.
absl::StatusOr<Numerics::Rope> ReadRope(const HfConfig& config,
                                        const Transformer& model,
                                        std::vector<std::string>& other_keys) {
  const std::string object = ConfigReader(config, {}).HasObject("rope_scaling")
                                 ? "rope_scaling."
                                 : "rope_parameters.";
  absl::Status status;
  const auto number = [&](const char* name, double otherwise = 0) {
    const std::string key = object + name;
    ConfigReader reader(config, {{key}});
    const double value = reader.Number(key, kMost);
    status.Update(reader.status());
    return value > 0 ? value : otherwise;
  };
  const std::string type = object + "rope_type";
  const std::string older_type = object + "type";
  const std::string truncate = object + "truncate";
  ConfigReader reader(config,
                      {{"type", {}, {type, older_type}},
                       {truncate, true},
                       {"rope_theta", model.type == "mixtral" ? 1e6 : 1e4}});
  Numerics::Rope rope = {
      .type = reader.IsNull("type") ? "default" : reader.Text("type"),
      .theta = number("rope_theta", reader.Number("rope_theta", kMost)),
      .factor = number("factor"),
      .original_max_position_embeddings =
          number("original_max_position_embeddings"),
      .low_freq_factor = number("low_freq_factor"),
      .high_freq_factor = number("high_freq_factor"),
      .beta_fast = number("beta_fast", 32),
      .beta_slow = number("beta_slow", 1),
      .mscale = number("mscale"),
      .mscale_all_dim = number("mscale_all_dim")};
  if (rope.theta == 0) reader.Refuse("rope_theta", "it is a positive number");
  if (!reader.Flag(truncate)) other_keys.push_back(truncate);
  if (number("attention_factor") > 0) {
    other_keys.push_back(object + "attention_factor");
  }
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(reader.status());
  return rope;
}

}  // namespace

absl::Status ReadNumerics(const HfConfig& config, Transformer& model) {
  const bool deepseek = model.latent.has_value();
  ConfigReader reader(config, {EpsilonKey(model.type),
                               {"attn_logit_softcapping", 50.0},
                               {"query_pre_attn_scalar", 256.0},
                               {"scale_attn_weights", true},
                               {"scale_attn_by_inverse_layer_idx", false},
                               {"norm_topk_prob", deepseek},
                               {"routed_scaling_factor", 2.5},
                               {"n_group", 8.0},
                               {"topk_group", 4.0},
                               {"router_jitter_noise", 0.0}});
  Numerics& numerics = model.numerics;
  // For these, null does not mean none.
  const auto required = [&](const char* key) {
    if (reader.IsNull(key)) reader.Refuse(key, "it is a number");
    return reader.Number(key, kMost);
  };
  numerics.norm_epsilon = required("epsilon");
  const auto note_unless = [&](const char* key, bool usual) {
    if (!usual) numerics.other_keys.emplace_back(key);
  };
  if (model.rotary_width > 0) {
    ASSIGN_OR_RETURN(numerics.rope,
                     ReadRope(config, model, numerics.other_keys));
  }
  if (model.caps_scores) {
    numerics.score_cap = reader.Number("attn_logit_softcapping", kMost);
  }
  if (model.type == "gemma2") {
    note_unless("query_pre_attn_scalar",
                reader.Number("query_pre_attn_scalar", kMost) ==
                    static_cast<double>(model.head_width));
  } else if (model.type == "gpt2") {
    note_unless("scale_attn_weights", reader.Flag("scale_attn_weights"));
    note_unless("scale_attn_by_inverse_layer_idx",
                !reader.Flag("scale_attn_by_inverse_layer_idx"));
  } else if (model.type == "mixtral") {
    numerics.router.normalizes = true;
    note_unless("router_jitter_noise",
                reader.Number("router_jitter_noise", kMost) == 0);
  } else if (model.has_experts()) {
    numerics.router.normalizes =
        !reader.IsNull("norm_topk_prob") && reader.Flag("norm_topk_prob");
  }
  if (deepseek && model.has_experts()) {
    const auto count = [&](const char* key) {
      return reader.IsNull(key) ? 1 : reader.Integer(key, 1, INT32_MAX);
    };
    numerics.router.scale = required("routed_scaling_factor");
    numerics.router.groups = count("n_group");
    numerics.router.chosen_groups = count("topk_group");
  }
  return reader.status();
}

}  // namespace shardplan
