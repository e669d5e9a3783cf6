#include "core/job/transformer_writer.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/job/trainers.h"

namespace shardplan {

using Name = GraphWriter::Name;

TransformerWriter::TransformerWriter(const Job& job, const Layout& layout,
                                     const LayoutMesh& mesh, int64_t groups)
    : job_(job),
      model_(job.model),
      layout_(layout),
      mesh_(mesh),
      groups_(groups),
      batch_(int64_t{layout.data} * layout.micro_batch),
      sequence_(mesh.context +
                (layout.sequence_parallel ? mesh.tensor : Cuts())),
      megatron_(job.trainer.name == Trainer::Name::kMegatron),
      per_op_(!megatron_ && layout.recompute == LayerRecompute::kSelective),
      graph_(mesh.shape) {}

Graph TransformerWriter::Write() && {
  Name x = Embed();
  for (int i = 0; i < std::ssize(model_.layers); ++i) {
    const Transformer::Layer& layer = model_.layers[i];
    matmuls_ = 0;
    EnterLayer(i, "attention");
    x = AddResult(x, Attention(Norm("norm", x, model_.hidden), layer),
                  /*ends_layer=*/false);
    EnterLayer(i, "mlp");
    const Name y = Norm("norm", x, model_.hidden);
    x = AddResult(x,
                  layer.has_experts ? Experts(y) : Mlp("", y, model_.mlp_width),
                  /*ends_layer=*/true);
  }
  graph_.Enter("head", Recompute::kUnspecified);
  graph_.Op("mean", {TokenLosses(Norm("norm", x, model_.hidden))});
  Graph graph = std::move(graph_).Finish();
  graph.nodes.back().outputs = {std::string(kLossName)};
  graph.name = model_.type;
  return graph;
}

void TransformerWriter::EnterLayer(int index, absl::string_view part) {
  graph_.Enter(absl::StrCat("layers.", index, ".", part),
               per_op_ || layout_.recompute == LayerRecompute::kFull
                   ? Recompute::kAlways
                   : Recompute::kUnspecified);
}

Name TransformerWriter::Weight(absl::string_view name, Shape shape,
                               DimCuts cuts) {
  return graph_.Weight(name, std::move(shape), std::move(cuts),
                       IfShared(mesh_.data + mesh_.context));
}

Name TransformerWriter::Linear(absl::string_view name, const Name& x,
                               int64_t from, int64_t to, Cut cut, bool bias) {
  const Cuts rows = cut == Cut::kRows ? mesh_.tensor : Cuts();
  const Cuts columns = cut == Cut::kColumns ? mesh_.tensor : Cuts();
  std::vector<Name> inputs = {
      x, Weight(absl::StrCat(name, ".weight"), {from, to}, {rows, columns})};
  if (bias) {
    inputs.push_back(Weight(absl::StrCat(name, ".bias"), {to}, {columns}));
  }
  const Name y = graph_.Op(bias ? "linear_v2" : "matmul", std::move(inputs));
  if (per_op_ && matmuls_++ % 2 == 0) graph_.SetRecompute(Recompute::kNever);
  if (cut == Cut::kNone) return graph_.Pin(y, Residual());
  graph_.Pin(y, {mesh_.data, mesh_.context, columns}, rows);
  return rows.empty() ? y : Move(y, Residual());
}

Name TransformerWriter::Norm(absl::string_view name, const Name& x,
                             int64_t width, int rank) {
  const Name scale = Weight(absl::StrCat(name, ".weight"), {width}, {Cuts()});
  if (model_.norm == Transformer::Norm::kRms) {
    if (job_.trainer.fused) return graph_.Op("rms_norm", {x, scale});
    const Name wide = Cast(x, DType::kFloat32);
    const Name mean = graph_.Op("mean", {graph_.Op("square", {wide})},
                                {{"axis", IntList{-1}}, {"keepdim", true}});
    const Name normed =
        graph_.Op("multiply", {wide, graph_.Op("rsqrt", {mean})});
    return graph_.Op("multiply", {Cast(normed, DType::kBFloat16), scale});
  }
  return graph_.Op(
      "layer_norm",
      {x, scale, Weight(absl::StrCat(name, ".bias"), {width}, {Cuts()})},
      {{"begin_norm_axis", rank - 1.0}});
}

Name TransformerWriter::Cast(const Name& x, DType dtype) {
  return graph_.Op("cast", {x}, {{"dtype", DTypeName(dtype)}});
}

Name TransformerWriter::Dropout(const Name& x, double share) {
  return share == 0 ? x : graph_.Op("dropout", {x}, {{"p", share}});
}

// One kernel, whose gradient reads its inputs. `name` is a literal.
Name TransformerWriter::Pointwise(absl::string_view name,
                                  std::vector<Name> inputs) {
  return graph_.Op("elementwise", std::move(inputs), {{"name", name}});
}

Name TransformerWriter::Move(const Name& x, DimCuts cuts) {
  return graph_.Move(x, std::move(cuts),
                     layout_.recompute == LayerRecompute::kFull);
}

// Megatron-LM gathers the sequence again for the weights' gradients. PyTorch
// keeps what it gathered.
Name TransformerWriter::ForColumns(const Name& x) {
  if (megatron_ || sequence_ == mesh_.context) return x;
  return graph_.Move(x, {mesh_.data, mesh_.context, {}},
                     layout_.recompute != LayerRecompute::kNone);
}

// For each of several matmuls that read `x`. `gathered` starts empty.
Name TransformerWriter::ForColumns(const Name& x, Name& gathered) {
  if (GathersForEachMatmul(job_) && sequence_ != mesh_.context) {
    // Readers of one tensor would share a gather, so each gets its own view.
    return ForColumns(Move(x, {mesh_.data, sequence_, {}}));
  }
  if (gathered.empty()) gathered = ForColumns(x);
  return gathered;
}

Name TransformerWriter::AddResult(const Name& x, Name result, bool ends_layer) {
  if (model_.norms_results) result = Norm("result_norm", result, model_.hidden);
  result = Dropout(result, model_.residual_dropout);
  // These replay a layer to its end, although no gradient needs the last
  // matmul's result. A kernel whose gradient reads its inputs has that effect.
  const bool replays_all =
      megatron_ || job_.trainer.name == Trainer::Name::kPaddleFormers;
  if (ends_layer && replays_all && layout_.recompute == LayerRecompute::kFull) {
    return Pointwise("add", {x, result});
  }
  return graph_.Op("add", {x, result});
}

Name TransformerWriter::Embed() {
  const int64_t length = job_.sequence_length;
  graph_.Enter("embedding", Recompute::kUnspecified);
  const Name tokens = graph_.Data("tokens", {batch_, length}, DType::kInt64,
                                  {mesh_.data, mesh_.context});
  table_ =
      Weight("table", {model_.vocabulary, model_.hidden}, {mesh_.tensor, {}});
  Name x = graph_.Pin(graph_.Op("embedding", {tokens, table_}),
                      {mesh_.data, mesh_.context, {}}, mesh_.tensor);
  if (!mesh_.tensor.empty()) x = Move(x, Residual());
  if (model_.scales_embedding) x = graph_.Op("scale", {x});
  if (model_.learned_positions > 0) {
    const Name rows = graph_.Op(
        "embedding",
        {graph_.Data("positions", {length}, DType::kInt64, {sequence_}),
         Weight("position_table", {model_.learned_positions, model_.hidden},
                {{}, {}})});
    x = graph_.Op("add", {x, graph_.Pin(rows, {sequence_, {}})});
  }
  return Dropout(x, model_.embedding_dropout);
}

Name TransformerWriter::TokenLosses(const Name& x) {
  const DimCuts by_token = {mesh_.data, mesh_.context, {}};
  Name y = megatron_ || sequence_ == mesh_.context
               ? x
               : graph_.Move(x, by_token, /*recomputed=*/false);
  const Name table = model_.tied_head
                         ? table_
                         : Weight("table", {model_.vocabulary, model_.hidden},
                                  {mesh_.tensor, {}});
  const Name labels = graph_.Data("labels", {batch_, job_.sequence_length, 1},
                                  DType::kInt64, by_token);
  // torchtitan goes through the tokens in chunks, and never has all the logits.
  const bool chunked = job_.trainer.name == Trainer::Name::kTorchtitan;
  if (chunked && job_.trainer.fused && !model_.caps_logits) {
    return graph_.Pin(graph_.Op("linear_cross_entropy", {y, table, labels}),
                      by_token);
  }
  const DimCuts by_class = {mesh_.data, mesh_.context, mesh_.tensor};
  y = graph_.Pin(graph_.Op("matmul", {y, table}, {{"transpose_y", true}}),
                 by_class);
  if (model_.caps_logits) y = graph_.Op("tanh", {y});
  if (!chunked) y = Cast(y, DType::kFloat32);
  const std::vector<Name> results =
      graph_.Node("cross_entropy_with_softmax", {y, labels}, 2);
  graph_.Pin(results[0], by_class);
  return results[1];
}

}  // namespace shardplan
