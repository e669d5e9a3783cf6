// A layer's attention, from its normed input to its result.
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/job/transformer_writer.h"

namespace shardplan {

using Name = GraphWriter::Name;

Name TransformerWriter::Attention(const Name& x,
                                  const Transformer::Layer& layer) {
  Heads heads = model_.latent ? ProjectLatent(x, *model_.latent) : Project(x);
  const int64_t width =
      model_.latent ? model_.latent->value_width : model_.head_width;
  // Megatron-LM's selective recomputation takes just this part.
  const bool core_only =
      megatron_ && layout_.recompute == LayerRecompute::kSelective;
  Name y;
  if (model_.eager_attention) {
    const Recompute around = graph_.recompute();
    if (core_only) graph_.SetRecomputeFromHere(Recompute::kAlways);
    y = AttendEagerly(heads);
    graph_.SetRecomputeFromHere(around);
  } else {
    GraphWriter::Attributes attrs = {{"causal", true},
                                     {"dropout", model_.attention_dropout}};
    if (Slides(job_, layer)) {
      attrs.push_back({"window", static_cast<double>(layer.window)});
    }
    y = graph_.Pin(
        graph_.Op("flash_attn", {heads.query, heads.key, heads.value},
                  std::move(attrs)),
        ByHead());
    if (core_only) graph_.SetRecompute(Recompute::kAlways);
    if (per_op_) graph_.SetRecompute(Recompute::kNever);
  }
  // The next matmul keeps its own copy.
  if (core_only || model_.eager_attention) y = graph_.Op("assign", {y});
  return Linear("output", graph_.Reshape(y, {0, 0, model_.heads * width}),
                model_.heads * width, model_.hidden, Cut::kRows,
                model_.attention_output_bias);
}

TransformerWriter::Heads TransformerWriter::Project(const Name& x) {
  const int64_t width = model_.head_width;
  const int64_t groups = model_.key_value_heads;
  Name gathered;
  const auto project = [&](absl::string_view name, int64_t count) {
    return Linear(name, ForColumns(x, gathered), model_.hidden, count * width,
                  Cut::kColumns, model_.query_key_value_bias);
  };
  const auto by_head = [&](const Name& y) {
    return graph_.Reshape(y, {0, 0, -1, width});
  };
  Heads heads;
  if (megatron_ && groups % layout_.tensor == 0) {
    // One matmul makes all three, a group of heads at a time.
    const Name packed =
        graph_.Reshape(project("query_key_value", model_.heads + 2 * groups),
                       {0, 0, groups, -1});
    const std::vector<Name> parts = graph_.Node(
        "split", {packed}, 3,
        {{"sections", IntList{model_.heads / groups * width, width, width}},
         {"axis", 3.0}});
    heads = {by_head(parts[0]), parts[1], parts[2]};
  } else {
    heads = {by_head(project("query", model_.heads)),
             by_head(project("key", groups)),
             by_head(project("value", groups))};
  }
  if (model_.norms_heads) {
    heads.query = Norm("query_norm", heads.query, width, /*rank=*/4);
    heads.key = Norm("key_norm", heads.key, width, /*rank=*/4);
  }
  // Each tensor device needs a whole key head, and eager attention one for each
  // query head.
  const int64_t count =
      model_.eager_attention ? model_.heads : std::lcm(groups, layout_.tensor);
  return {Rotate(heads.query), Repeat(Rotate(heads.key), groups, count, width),
          Repeat(heads.value, groups, count, width)};
}

TransformerWriter::Heads TransformerWriter::ProjectLatent(
    const Name& x, const Transformer::Latent& latent) {
  const int64_t turned = model_.rotary_width;
  const int64_t still = model_.head_width - turned;
  const bool bias = model_.query_key_value_bias;
  const auto widen = [&](absl::string_view name, const Name& y, int64_t from,
                         int64_t width) {
    return graph_.Reshape(
        Linear(name, ForColumns(y), from, model_.heads * width, Cut::kColumns),
        {0, 0, model_.heads, width});
  };
  const auto split = [&](const Name& y, int64_t first, int64_t second) {
    return graph_.Node("split", {y}, 2,
                       {{"sections", IntList{first, second}}, {"axis", -1.0}});
  };
  const int64_t rank = latent.query_rank;
  const Name query = rank == 0
                         ? widen("query", x, model_.hidden, model_.head_width)
                         : widen("query",
                                 Norm("query_norm",
                                      Linear("query_latent", x, model_.hidden,
                                             rank, Cut::kNone, bias),
                                      rank),
                                 rank, model_.head_width);
  const std::vector<Name> narrow =
      split(Linear("key_value_latent", x, model_.hidden,
                   latent.key_value_rank + turned, Cut::kNone, bias),
            latent.key_value_rank, turned);
  const std::vector<Name> wide =
      split(widen("key_value",
                  Norm("key_value_norm", narrow[0], latent.key_value_rank),
                  latent.key_value_rank, still + latent.value_width),
            still, latent.value_width);
  const Name shared = graph_.Op(
      "expand", {Rotate(graph_.Reshape(narrow[1], {0, 0, 1, turned}))},
      {{"shape", IntList{batch_, job_.sequence_length, model_.heads, turned}}});
  return {Rotate(query),
          graph_.Op("concat", {wide[0], graph_.Pin(shared, ByHead())},
                    {{"axis", 3.0}}),
          wide[1]};
}

Name TransformerWriter::Rotate(const Name& x) {
  if (model_.rotary_width == 0) return x;
  if (cosines_.empty()) {
    const auto table = [&](absl::string_view name) {
      return graph_.Data(name, {job_.sequence_length, 1, model_.rotary_width},
                         DType::kBFloat16, {mesh_.context, {}, {}});
    };
    cosines_ = table("cosines");
    sines_ = table("sines");
  }
  const auto turn = [&](const Name& y) {
    return graph_.Op("rotary_embedding", {y, cosines_, sines_});
  };
  if (job_.trainer.fused) return turn(x);
  return Cast(turn(Cast(x, DType::kFloat32)), DType::kBFloat16);
}

Name TransformerWriter::Repeat(const Name& x, int64_t from, int64_t to,
                               int64_t width) {
  if (from == to) return x;
  const Name repeated = graph_.Op(
      "expand", {graph_.Reshape(x, {0, 0, from, 1, width})},
      {{"shape",
        IntList{batch_, job_.sequence_length, from, to / from, width}}});
  return graph_.Pin(
      graph_.Op("assign", {graph_.Reshape(repeated, {0, 0, to, width})}),
      ByHead());
}

Name TransformerWriter::AttendEagerly(const Heads& heads) {
  const auto swap = [&](const Name& x) {
    return graph_.Op("transpose", {x}, {{"perm", IntList{0, 2, 1, 3}}});
  };
  const DimCuts by_query = {mesh_.data, mesh_.tensor, mesh_.context, {}};
  Name scores =
      graph_.Pin(graph_.Op("matmul", {swap(heads.query), swap(heads.key)},
                           {{"transpose_y", true}}),
                 by_query);
  if (model_.caps_scores) scores = graph_.Op("tanh", {scores});
  // A fused softmax scales and masks as it goes.
  if (!job_.trainer.fused) scores = graph_.Op("scale", {scores});
  const Name weights =
      Dropout(graph_.Op("softmax", {scores}), model_.attention_dropout);
  return swap(
      graph_.Pin(graph_.Op("matmul", {weights, swap(heads.value)}), by_query));
}

}  // namespace shardplan
