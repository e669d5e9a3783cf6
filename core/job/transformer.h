// One description of every decoder that a job may train.
#ifndef SHARDPLAN_CORE_JOB_TRANSFORMER_H_
#define SHARDPLAN_CORE_JOB_TRANSFORMER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardplan {

struct Transformer {
  enum class Norm : uint8_t { kRms, kLayer };  // Only kLayer has a bias.
  // Other functions of one element cost what kGelu does.
  enum class Activation : uint8_t { kSilu, kGelu, kRelu, kSquaredRelu };

  // What may differ from one layer to the next.
  struct Layer {
    bool has_experts = false;
    int64_t window = 0;  // The most keys that a query sees. 0: all before it.

    auto operator<=>(const Layer&) const = default;
  };
  // DeepSeek's attention, whose queries, keys and values come from narrow
  // vectors. All heads share the keys' rotary part.
  struct Latent {
    int64_t query_rank;  // 0: one matmul makes the queries.
    int64_t key_value_rank;
    int64_t value_width;
  };
  // Each is gated, and has no bias.
  struct Experts {
    int64_t count = 0;
    int64_t chosen = 0;        // By each token.
    int64_t width = 0;         // The hidden units of one.
    int64_t shared_width = 0;  // Those of an MLP that every token passes too.
  };
  // What decides the model's results but not its cost. Only the trainers'
  // configs need it.
  struct Numerics {
    // Named as in a config's rope_parameters. 0: not given.
    struct Rope {
      std::string type;  // "default" if nothing is scaled.
      double theta = 0;
      double factor = 0;
      double original_max_position_embeddings = 0;
      double low_freq_factor = 0, high_freq_factor = 0;
      double beta_fast = 0, beta_slow = 0;
      double mscale = 0, mscale_all_dim = 0;
    };
    struct Router {
      bool normalizes = false;  // The chosen experts' weights add up to 1.
      double scale = 1;         // Then they are multiplied by this.
      int64_t groups = 0;       // Of experts. 0: softmax scores, and no groups.
      int64_t chosen_groups = 0;
    };
    std::string activation;  // As transformers names it.
    double norm_epsilon = 0;
    double score_cap = 0;
    Rope rope;
    Router router;
    // The config's keys that ask for something which is not held here.
    std::vector<std::string> other_keys;
  };

  std::string type;  // The config's model_type.
  std::vector<Layer> layers;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t learned_positions = 0;  // The rows of their table, if there is one.
  bool scales_embedding = false;
  bool tied_head = false;
  bool caps_logits = false;  // With a tanh.

  Norm norm = Norm::kRms;
  bool norms_results = false;  // Of attention and the MLP, beside their inputs.

  int64_t heads = 0;
  int64_t key_value_heads = 0;
  int64_t head_width = 0;        // Of a query or key, with its rotary part.
  int64_t rotary_width = 0;      // 0: nothing turns.
  std::optional<Latent> latent;  // Biases are then on the narrow vectors.
  bool norms_heads = false;      // Each query and key, before it turns.
  bool query_key_value_bias = false;
  bool attention_output_bias = false;
  bool eager_attention = false;
  bool caps_scores = false;

  int64_t mlp_width = 0;
  Activation activation = Activation::kSilu;
  bool gated_mlp = true;
  bool mlp_bias = false;
  Experts experts;

  double embedding_dropout = 0;
  double attention_dropout = 0;
  double residual_dropout = 0;

  Numerics numerics;

  // Sentences on what the config asks for that is not priced.
  std::vector<std::string> left_out;

  bool has_experts() const { return experts.count > 0; }
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_TRANSFORMER_H_
