// A layer's MLP or experts, from its normed input to its result.
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/job/transformer_writer.h"

namespace shardplan {

using Name = GraphWriter::Name;

// The activation of the first, times the others.
Name TransformerWriter::Activate(std::vector<Name> inputs) {
  using enum Transformer::Activation;
  if (job_.trainer.fused) return Pointwise("activation", std::move(inputs));
  const Transformer::Activation kind = model_.activation;
  Name y = graph_.Op(kind == kSilu   ? "silu"
                     : kind == kGelu ? "gelu"
                                     : "relu",
                     {inputs[0]});
  if (kind == kSquaredRelu) y = graph_.Op("square", {y});
  for (size_t i = 1; i < inputs.size(); ++i) {
    y = graph_.Op("multiply", {y, inputs[i]});
  }
  return y;
}

Name TransformerWriter::Mlp(absl::string_view prefix, const Name& x,
                            int64_t width) {
  Name gathered;
  const auto widen = [&](absl::string_view name, int64_t to) {
    return Linear(absl::StrCat(prefix, name), ForColumns(x, gathered),
                  model_.hidden, to, Cut::kColumns, model_.mlp_bias);
  };
  Name y;
  if (!model_.gated_mlp) {
    y = Activate({widen("up", width)});
  } else if (megatron_ && job_.trainer.fused && width % layout_.tensor == 0 &&
             model_.activation == Transformer::Activation::kSilu) {
    // One matmul makes the gate and what it gates, in pairs.
    y = graph_.Reshape(widen("gate_up", 2 * width), {0, 0, width, 2});
    y = graph_.Reshape(graph_.Op("swiglu", {y}), {0, 0, width});
  } else {
    y = Activate({widen("gate", width), widen("up", width)});
  }
  return Linear(absl::StrCat(prefix, "down"), y, width, model_.hidden,
                Cut::kRows, model_.mlp_bias);
}

// Routing is balanced: each group of tokens fills the same number of slots of
// every expert. So which token takes which slot costs nothing, and is an input.
Name TransformerWriter::Experts(const Name& x) {
  const auto [count, chosen, width, shared_width] = model_.experts;
  const int64_t hidden = model_.hidden;
  const int64_t tokens = batch_ * job_.sequence_length / groups_;
  const int64_t slots = CeilDivide(tokens * chosen, count);
  if (slot_tokens_.empty()) {
    const auto table = [&](absl::string_view name, Shape shape) {
      return graph_.Data(name, std::move(shape), DType::kInt64, {{}, {}});
    };
    slot_tokens_ = table("slot_tokens", {count, slots});
    slot_routes_ = table("slot_routes", {count, slots});
    route_slots_ = table("route_slots", {tokens, chosen});
  }
  // A group is the tokens of one device, in the devices' order.
  const int64_t pieces = groups_ / layout_.data;
  const Cuts within =
      pieces == layout_.context ? mesh_.context : mesh_.context + mesh_.tensor;
  const Cuts by_group = mesh_.data + within;
  const bool moves = within != sequence_;
  const auto swap = [&](const Name& y, int64_t first, int64_t second) {
    return graph_.Op(
        "transpose",
        {graph_.Reshape(y, {layout_.data, first, second,
                            job_.sequence_length / pieces, hidden})},
        {{"perm", IntList{0, 2, 1, 3, 4}}});
  };
  const Name grouped =
      graph_.Reshape(swap(moves ? Move(x, {mesh_.data, within, {}}) : x,
                          layout_.micro_batch, pieces),
                     {groups_, tokens, hidden});

  const Name scores = graph_.Pin(
      graph_.Op("matmul",
                {grouped, Weight("router", {hidden, count}, {{}, {}})}),
      {by_group, {}, {}});
  const Name shares = graph_.Op("topk", {graph_.Op("softmax", {scores})},
                                {{"k", static_cast<double>(chosen)}});

  const auto pick = [&](const Name& y, const Name& table) {
    return graph_.Op("index", {y, table}, {{"axis", 1.0}});
  };
  const DimCuts at_home = {by_group, {}, {}, {}};
  const DimCuts at_expert = {mesh_.expert_data, mesh_.expert, {}, {}};
  const auto send = [&](const Name& y, const DimCuts& to) {
    return at_home == at_expert ? y : Move(y, to);
  };
  const auto matrices = [&](absl::string_view name, int64_t from, int64_t to,
                            Cuts rows, Cuts columns) {
    return graph_.Weight(name, {count, from, to}, {mesh_.expert, rows, columns},
                         IfShared(mesh_.expert_data));
  };
  const Name rows = send(pick(grouped, slot_tokens_), at_expert);
  const auto widen = [&](absl::string_view name) {
    return graph_.Pin(
        graph_.Op("matmul", {rows, matrices(name, hidden, width, {},
                                            mesh_.expert_tensor)}),
        {mesh_.expert_data, mesh_.expert, {}, mesh_.expert_tensor});
  };
  // Trainers weigh the routes here, so that they need not keep the results.
  Name y =
      Activate({widen("experts.gate"), widen("experts.up"),
                send(pick(graph_.Reshape(shares, {0, -1, 1}), slot_routes_),
                     at_expert)});
  y = graph_.Op("matmul", {y, matrices("experts.down", width, hidden,
                                       mesh_.expert_tensor, {})});
  y = send(graph_.Pin(y, at_expert, mesh_.expert_tensor), at_home);

  y = graph_.Op("sum", {pick(graph_.Reshape(y, {0, -1, hidden}), route_slots_)},
                {{"axis", IntList{2}}});
  y = graph_.Reshape(swap(y, pieces, layout_.micro_batch),
                     {batch_, job_.sequence_length, hidden});
  if (moves) y = Move(y, Residual());
  if (shared_width == 0) return y;
  return graph_.Op("add", {y, Mlp("shared.", x, shared_width)});
}

}  // namespace shardplan
