#include "core/job/hf_config.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/job/config_reader.h"
#include "core/job/model_types.h"
#include "core/job/numerics.h"

namespace shardplan {
namespace {

using Activation = Transformer::Activation;

// Far above any real model. Within them, a model's bytes fit in an int64.
constexpr int64_t kMostRows = 1 << 24;  // Of an embedding.
constexpr int64_t kMostHidden = 1 << 17;
constexpr int64_t kMostMlpWidth = 1 << 20;
constexpr int64_t kMostHeads = 1 << 12;
constexpr int64_t kMostHeadWidth = 1 << 12;
constexpr int64_t kMostExperts = 1 << 14;
constexpr int64_t kMostExpertUnits = 1 << 26;  // Of all of a layer's experts.
constexpr int64_t kMostCount = INT32_MAX;      // Of what sizes nothing.

constexpr char kWayOut[] =
    "plan this model through the PyTorch bridge, with shardplan.torch.plan";

// All of transformers' but the two that have parameters.
constexpr std::pair<absl::string_view, Activation> kActivations[] = {
    {"gelu", Activation::kGelu},
    {"gelu_10", Activation::kGelu},
    {"gelu_accurate", Activation::kGelu},
    {"gelu_fast", Activation::kGelu},
    {"gelu_new", Activation::kGelu},
    {"gelu_python", Activation::kGelu},
    {"gelu_python_tanh", Activation::kGelu},
    {"gelu_pytorch_tanh", Activation::kGelu},
    {"hardswish", Activation::kGelu},
    {"laplace", Activation::kGelu},
    {"leaky_relu", Activation::kGelu},
    {"linear", Activation::kGelu},
    {"mish", Activation::kGelu},
    {"quick_gelu", Activation::kGelu},
    {"relu", Activation::kRelu},
    {"relu2", Activation::kSquaredRelu},
    {"relu6", Activation::kGelu},
    {"sigmoid", Activation::kGelu},
    {"silu", Activation::kSilu},
    {"sqrtsoftplus", Activation::kGelu},
    {"swish", Activation::kSilu},
    {"tanh", Activation::kGelu}};

// Advice for a config of an unknown type that holds or names a known model.
std::string NearerWayOut(const HfConfig& config) {
  ConfigReader reader(config, {{"text_config.model_type"}, {"architectures"}});
  const std::string inner = reader.Text("text_config.model_type");
  const auto classes = reader.List<std::string>("architectures");
  for (const ModelType& known : ModelTypes()) {
    const std::string& type = known.fixed.type;
    if (type == inner) {
      return absl::StrCat("give its text_config alone to price just the ", type,
                          " within, or ");
    }
    const std::string causal =
        absl::StrReplaceAll(type, {{"_", ""}}) + "forcausallm";
    for (const std::string& name : classes) {
      if (absl::AsciiStrToLower(name) != causal) continue;
      return absl::StrCat("set it to ", type,
                          " if the layers are those of the ", name,
                          " that it names, or ");
    }
  }
  return "";
}

absl::StatusOr<const ModelType*> FindType(const HfConfig& config) {
  ConfigReader reader(config, {{"model_type"}});
  const std::string name = reader.Text("model_type");
  RETURN_IF_ERROR(reader.status());
  std::vector<absl::string_view> names;
  for (const ModelType& type : ModelTypes()) {
    if (type.fixed.type == name) return &type;
    names.push_back(type.fixed.type);
  }
  return Invalid("model.model_type: got ",
                 name.empty() ? "nothing" : Quote(name),
                 ", but expected one of ", absl::StrJoin(names, ", "), "; ",
                 NearerWayOut(config), kWayOut);
}

// One part of the model at a time. Each reads only keys that its type knows.
class ModelReader {
 public:
  ModelReader(const HfConfig& config, const ModelType& type)
      : config_(config, type.keys), type_(type), model_(type.fixed) {}

  absl::StatusOr<Transformer> Read() && {
    RefuseOtherModels();
    ReadTrunk();
    ReadAttention();
    ReadWindows();
    ReadMlp();
    if (config_.Knows("num_experts")) ReadExperts();
    NoteWhatIsLeftOut();
    RETURN_IF_ERROR(config_.status());
    return std::move(model_);
  }

 private:
  // `otherwise` stands for null, and for a key that the type does not have.
  int64_t IntegerOr(int64_t otherwise, absl::string_view name, int64_t least,
                    int64_t most) {
    return config_.IsNull(name) ? otherwise
                                : config_.Integer(name, least, most);
  }

  void RefuseOtherModels() {
    const std::string why = absl::StrCat(
        "a job's model is a causal decoder with self-attention alone; ",
        kWayOut);
    if (!config_.Flag("is_causal")) config_.Refuse("is_causal", why);
    for (const char* name :
         {"use_bidirectional_attention", "add_cross_attention"}) {
      if (config_.Flag(name)) config_.Refuse(name, why);
    }
    if (config_.HasObject("per_layer_config")) {
      config_.Fail(Invalid(
          "model.per_layer_config: got overrides, but a job's layers all have "
          "the same sizes; ",
          kWayOut));
    }
  }

  void ReadTrunk() {
    const int64_t layers = config_.Integer("num_hidden_layers", 1, kMostCount);
    if (layers > kMaxJobLayers.value) {
      config_.Fail(PastLimit(
          absl::StrCat("model.", config_.Spelling("num_hidden_layers")), layers,
          "layers", kMaxJobLayers));
    } else {
      model_.layers.resize(layers);
    }
    model_.vocabulary = config_.Integer("vocab_size", 1, kMostRows);
    model_.hidden = config_.Integer("hidden_size", 1, kMostHidden);
    if (config_.Knows("n_positions")) {
      model_.learned_positions = config_.Integer("n_positions", 1, kMostRows);
    }
    model_.tied_head = config_.Flag("tie_word_embeddings");
    model_.caps_logits = Caps("final_logit_softcapping");
    model_.embedding_dropout = config_.Number("embd_pdrop", 1);
    model_.residual_dropout = config_.Number("resid_pdrop", 1);
  }

  bool Caps(absl::string_view name) {
    return config_.Number(name, kMostCount) > 0;
  }

  void ReadAttention() {
    model_.heads = config_.Integer("num_attention_heads", 1, kMostHeads);
    if (type_.heads_divide_hidden && model_.hidden % model_.heads != 0) {
      config_.Refuse("num_attention_heads",
                     absl::StrCat("it must divide the hidden size, which is ",
                                  model_.hidden));
    }
    model_.key_value_heads =
        IntegerOr(model_.heads, "num_key_value_heads", 1, kMostHeads);
    if (model_.heads % model_.key_value_heads != 0) {
      config_.Refuse("num_key_value_heads",
                     absl::StrCat("it must divide the ", model_.heads,
                                  " attention heads"));
    }
    if (config_.Knows("kv_lora_rank")) {
      ReadLatentHeads();
    } else {
      ReadHeads();
    }
    if (config_.Flag("attention_bias")) {
      model_.query_key_value_bias = model_.attention_output_bias = true;
    }
    model_.attention_dropout = config_.Number("attention_dropout", 1);
    model_.caps_scores = Caps("attn_logit_softcapping");
    const std::string kernel = config_.Text("attn_implementation");
    model_.eager_attention = kernel == "eager";
    // A name with a slash is that of a kernel on the Hub.
    if (!kernel.empty() && kernel != "eager" && kernel != "sdpa" &&
        kernel != "flex_attention" && !absl::StrContains(kernel, "/") &&
        !absl::StartsWith(kernel, "flash_attention_")) {
      config_.Refuse("attn_implementation",
                     "expected eager, or a fused kernel such as sdpa, "
                     "flash_attention_2 or flex_attention");
    }
  }

  void ReadHeads() {
    const int64_t width =
        IntegerOr(model_.hidden / model_.heads, "head_dim", 1, kMostHeadWidth);
    model_.head_width = width;
    if (model_.learned_positions == 0) model_.rotary_width = width;
    if (config_.Knows("partial_rotary_factor")) {
      const auto turned =
          static_cast<int64_t>(static_cast<double>(width) *
                               config_.Number("partial_rotary_factor", 1));
      model_.rotary_width = turned + turned % 2;
    }
    if (width > 0 && model_.rotary_width % 2 == 0 &&
        model_.rotary_width <= width) {
      return;
    }
    config_.Refuse(
        config_.IsNull("head_dim") ? "num_attention_heads" : "head_dim",
        absl::StrCat("that gives a head ", width,
                     " elements, and a rotary embedding turns them in pairs"));
  }

  void ReadLatentHeads() {
    model_.latent = {
        .query_rank = IntegerOr(0, "q_lora_rank", 1, kMostHidden),
        .key_value_rank = config_.Integer("kv_lora_rank", 1, kMostHidden),
        .value_width = config_.Integer("v_head_dim", 1, kMostHeadWidth)};
    model_.rotary_width =
        config_.Integer("qk_rope_head_dim", 2, kMostHeadWidth);
    if (model_.rotary_width % 2 != 0) {
      config_.Refuse("qk_rope_head_dim",
                     "a rotary embedding turns elements in pairs");
    }
    model_.head_width = model_.rotary_width +
                        config_.Integer("qk_nope_head_dim", 1, kMostHeadWidth);
  }

  void ReadWindows() {
    const bool switched_off = config_.Knows("use_sliding_window") &&
                              !config_.Flag("use_sliding_window");
    const int64_t window =
        switched_off ? 0 : IntegerOr(0, "sliding_window", 1, kMostCount);
    const int64_t count = std::ssize(model_.layers);
    if (config_.IsNull("layer_types")) {
      for (int64_t i = IntegerOr(0, "max_window_layers", 0, kMostCount);
           i < count; i += type_.window_period) {
        model_.layers[i].window = window;
      }
      return;
    }
    const auto types = config_.List<std::string>("layer_types");
    if (std::ssize(types) != count) {
      return config_.Refuse("layer_types",
                            absl::StrCat("there are ", count, " layers"));
    }
    for (int64_t i = 0; i < count; ++i) {
      if (types[i] == "full_attention" || types[i] == "attention") continue;
      model_.layers[i].window = window;
      const bool slides = types[i] == "sliding_attention";
      if (slides && window > 0) continue;
      return config_.Fail(
          Invalid(Indexed("model.layer_types", i), ": got ", Quote(types[i]),
                  !slides ? ", but expected full_attention or sliding_attention"
                  : switched_off ? ", but use_sliding_window is false"
                                 : ", but sliding_window is null"));
    }
  }

  void ReadMlp() {
    // Only GPT-2 works out a width that is missing.
    model_.mlp_width =
        config_.Spelling("intermediate_size") == "n_inner"
            ? IntegerOr(4 * model_.hidden, "intermediate_size", 1,
                        kMostMlpWidth)
            : config_.Integer("intermediate_size", 1, kMostMlpWidth);
    if (config_.Flag("mlp_bias")) model_.mlp_bias = true;
    const std::string given = config_.Text("hidden_act");
    model_.numerics.activation = given;
    for (const auto& [name, activation] : kActivations) {
      if (name != given) continue;
      model_.activation = activation;
      return;
    }
    config_.Refuse("hidden_act",
                   absl::StrCat("expected one of transformers' activations "
                                "without parameters, such as silu, gelu or "
                                "relu2; ",
                                kWayOut));
  }

  void ReadExperts() {
    // Qwen alone makes every layer dense when there are no experts.
    const int64_t count = config_.Integer(
        "num_experts", config_.Knows("mlp_only_layers") ? 0 : 1, kMostExperts);
    const int64_t first = IntegerOr(0, "first_k_dense_replace", 0, kMostCount);
    const int64_t step = IntegerOr(1, "decoder_sparse_step", 1, kMostCount);
    const auto dense = config_.List<double>("mlp_only_layers");
    bool any = false;
    for (int64_t i = first; i < std::ssize(model_.layers); ++i) {
      any |= model_.layers[i].has_experts =
          count > 0 && (i + 1) % step == 0 &&
          std::ranges::count(dense, static_cast<double>(i)) == 0;
    }
    if (!any) return;
    const int64_t width =
        config_.Integer("moe_intermediate_size", 1,
                        std::min(kMostMlpWidth, kMostExpertUnits / count));
    model_.experts = {
        .count = count,
        .chosen = config_.Integer("num_experts_per_tok", 1, count),
        .width = width,
        .shared_width =
            width * IntegerOr(0, "n_shared_experts", 0, kMostMlpWidth / width)};
  }

  void NoteWhatIsLeftOut() {
    const auto note = [this](bool applies, absl::string_view name,
                             absl::string_view what) {
      if (!applies) return;
      model_.left_out.push_back(absl::StrCat(
          "The config's ", config_.Spelling(name), " ", what, "."));
    };
    const auto classes = config_.List<std::string>("architectures");
    const auto has_another_head = [](const std::string& name) {
      return !absl::EndsWith(name, "ForCausalLM") &&
             !absl::EndsWith(name, "LMHeadModel");
    };
    note(std::ranges::any_of(classes, has_another_head), "architectures",
         "names another head, but the causal language model's is priced");
    note(config_.HasObject("auto_map"), "auto_map",
         "names code of its own, but transformers' model is priced");
    note(config_.HasObject("quantization_config"), "quantization_config",
         "is left out: no weight is quantized");
    note(IntegerOr(0, "num_mtp_layers", 0, kMostCount) > 0, "num_mtp_layers",
         "is left out: transformers builds no layers that predict further "
         "tokens");
    note(config_.Flag("output_router_logits"), "output_router_logits",
         "is left out: the loss that balances the experts is not priced");
    note(config_.Number("router_jitter_noise", kMostCount) > 0,
         "router_jitter_noise", "is left out: the noise is not priced");
    note(config_.Flag("reorder_and_upcast_attn") && model_.eager_attention,
         "reorder_and_upcast_attn", "is left out: scores are in bfloat16");
    note(config_.Flag("gradient_checkpointing"), "gradient_checkpointing",
         "is left out: the layout says what is recomputed");
    note(config_.Flag("output_attentions"), "output_attentions",
         "is left out: no scores are returned");
    note(config_.Text("_attn_implementation") == "eager" &&
             !model_.eager_attention,
         "_attn_implementation",
         "is left out, as transformers reads only attn_implementation");
  }

  ConfigReader config_;
  const ModelType& type_;
  Transformer model_;
};

}  // namespace

absl::StatusOr<Transformer> ReadHfConfig(const HfConfig& config) {
  ASSIGN_OR_RETURN(const ModelType* type, FindType(config));
  ASSIGN_OR_RETURN(Transformer model, ModelReader(config, *type).Read());
  RETURN_IF_ERROR(ReadNumerics(config, model));
  return model;
}

}  // namespace shardplan
