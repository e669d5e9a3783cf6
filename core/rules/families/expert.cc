// Routing tokens to a mixture of experts, and back.
#include <algorithm>
#include <optional>

#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Tokens compete for each expert's capacity, so routing needs them all. It does
// not depend on their features. The slots of all experts may be one `kFlat`
// dim.
template <bool kFlat>
absl::StatusOr<Signature> Dispatch(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 2));
  RETURN_IF_ERROR(call.CheckRank(1, 2));
  ASSIGN_OR_RETURN(const int64_t k, call.IntAtLeast("k", 1));
  ASSIGN_OR_RETURN(const int64_t capacity, call.IntAtLeast("capacity", 1));
  if (call.Size(1, 1) != kUnknownSize && k > call.Size(1, 1)) {
    return call.BadInt("k", "at most the ", call.Size(1, 1), " experts");
  }
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim tokens = x[0];
  const Dim experts = op.WholeDim(call.Size(1, 1));
  const Dim choices = op.WholeDim(k);
  op.KeepWhole(tokens).Independent(x[1]).Expect(1, {tokens, experts});
  op.ExpectBroadcast(2, op.NewDim(1), experts);
  const bool padded = call.attrs.Bool("use_pad");
  Dims slots =
      padded ? Dims{experts, op.WholeDim(capacity)} : Dims{tokens, choices};
  if (kFlat || !padded) slots = op.Product(slots);
  op.Output(slots + x[1]).Output({tokens, choices}, call.DTypeOf(1));
  op.Output({choices, tokens}, DType::kInt32).Output(experts, DType::kInt64);
  return op.Output({tokens, choices}, DType::kInt32).Build();
}

template <bool kFlat>
absl::StatusOr<TensorSpecs> UndoDispatch(const OpCall& call) {
  constexpr int kWeights = 0, kDispatched = 3;
  const bool padded = call.attrs.Bool("use_pad");
  RETURN_IF_ERROR(call.CheckRank(kWeights, 2));
  RETURN_IF_ERROR(call.CheckRank(kDispatched, padded && !kFlat ? 3 : 2));
  const int64_t tokens = call.Size(kWeights, 0);
  int64_t experts = padded ? call.Size(kDispatched, 0) : kUnknownSize;
  if (kFlat && padded) {
    ASSIGN_OR_RETURN(const int64_t capacity, call.IntAtLeast("capacity", 1));
    experts = DivideSize(experts, capacity);
  }
  return TensorSpecs{
      {.shape = {tokens, call.Size(kDispatched, -1)},
       .dtype = call.DTypeOf(kDispatched)},
      {.shape = {tokens, experts}, .dtype = call.DTypeOf(kWeights)},
      {.absent = true}};
}

// Each token sums the rows that it chose, which may be any.
absl::StatusOr<Signature> Combine(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(0, 2));
  RETURN_IF_ERROR(call.CheckRank(1, 2));
  SignatureBuilder op(call);
  const Dims rows = op.Input(0);
  const Dims weights = op.Input(1);
  op.KeepWhole(rows[0]).Reduced(weights[1]);
  return op.Expect(2, weights).Output({weights[0], rows[1]}).Build();
}

// The share of `width` elements per route that falls to one expert, for each
// token, if the routes spread evenly.
int64_t PerExpert(int64_t width, int64_t choices, int64_t experts) {
  const int64_t routed = MultiplySizes(width, choices);
  if (routed == kUnknownSize || experts == kUnknownSize) return kUnknownSize;
  return CeilDivide(routed, std::max<int64_t>(experts, 1));
}

struct ExpertDims {
  Dim tokens, arrived, choices, experts, features, activated;
  DType dtype;
  double share;  // Of the tokens, that one expert gets if routes spread evenly.
};

// The kernels run one expert at a time. The counts of its temporary rows are
// those of shardplan.torch, with SwiGLU.
void HoldExpertRows(const ExpertDims& d, SignatureBuilder& op) {
  const auto hold = [&](KernelPass pass, int wide_rows, int activated_rows) {
    // The routes, sorted by expert.
    op.Holds({pass, {d.arrived, d.choices}, DType::kInt64, 2});
    op.Holds({pass, {d.arrived, d.features}, d.dtype, wide_rows * d.share});
    op.Holds(
        {pass, {d.arrived, d.activated}, d.dtype, activated_rows * d.share});
    // Each token's sum is kept in float32, and rows are widened to join it.
    op.Holds({pass, {d.arrived, d.features}, DType::kFloat32, d.share});
    if (ByteSize(d.dtype) < ByteSize(DType::kFloat32)) {
      op.Holds({pass, {d.tokens, d.features}, DType::kFloat32});
    }
  };
  hold(KernelPass::kForward, 2, 2);
  hold(KernelPass::kBackward, 3, 6);
}

// A route's row travels to its expert and back. No received row is kept for the
// gradient, so that sends x again.
void RouteTokens(const ExpertDims& d, DType weight_dtype,
                 SignatureBuilder& op) {
  using enum KernelPass;
  constexpr ObligationKind kOwed = ObligationKind::kRouteTokens;
  constexpr int kXGrad = 0, kWeightsGrad = 3;
  const Dims routes = {d.experts, d.arrived};
  const Dims rows = routes + d.features;
  const auto send = [&](KernelPass pass, absl::string_view what,
                        const Dims& dims, DType dtype,
                        std::optional<int> output = {}) {
    op.Exchanges({Exchange::Kind::kAllToAll,
                  what,
                  {pass, dims, dtype, d.share, kOwed},
                  output});
  };
  const Dim all_experts = op.WholeDim(op.SizeOf(d.experts));
  for (const KernelPass pass : {kForward, kBackward}) {
    op.Exchanges({Exchange::Kind::kAllGather,
                  "counts",
                  {pass, all_experts, DType::kInt64, 1, kOwed}});
    send(pass, "x", rows, d.dtype);
  }
  send(kForward, "y", rows, d.dtype);
  send(kBackward, "combine_weights", routes, weight_dtype);
  send(kBackward, "y_grad", rows, d.dtype);
  send(kBackward, "x_grad", rows, d.dtype, kXGrad);
  send(kBackward, "combine_weights_grad", routes, weight_dtype, kWeightsGrad);
  // Rows on their way out and in. The gradient holds those of x meanwhile.
  op.Holds({kForward, rows, d.dtype, 2 * d.share, kOwed});
  op.Holds({kBackward, rows, d.dtype, 3 * d.share, kOwed});
}

// Each token sums what its chosen experts make of it. No capacity makes tokens
// compete, and a shard of the experts skips the routes to all others. Between
// an expert's two matrices lies any function of a row, so their dims are whole.
absl::StatusOr<Signature> Experts(const OpCall& call) {
  constexpr int kUp = 1, kDown = 2, kIds = 3, kWeights = 4;
  constexpr int kUpBias = 5, kDownBias = 6;
  for (const int input : {0, kIds}) RETURN_IF_ERROR(call.CheckRank(input, 2));
  for (const int input : {kUp, kDown})
    RETURN_IF_ERROR(call.CheckRank(input, 3));
  const bool out_first = call.attrs.Bool("transpose_weight");
  SignatureBuilder op(call);
  const Dim tokens = op.NewDim(call.Size(0, 0));
  const Dim features = op.WholeDim(call.Size(0, 1));
  const Dim experts = op.NewDim(call.Size(kUp, 0));
  const Dim raised = op.WholeDim(call.Size(kUp, out_first ? 1 : 2));
  const Dim activated = op.WholeDim(call.Size(kDown, out_first ? 2 : 1));
  const Dim choices = op.WholeDim(call.Size(kIds, 1));
  const auto matrices = [&](Dim in, Dim out) {
    return out_first ? Dims{experts, out, in} : Dims{experts, in, out};
  };
  op.Expect(0, {tokens, features});
  op.Expect(kUp, matrices(features, raised));
  op.Expect(kDown, matrices(activated, features));
  op.Expect(kIds, {tokens, choices}).Expect(kWeights, {tokens, choices});
  op.Expect(kUpBias, {experts, raised}).Expect(kDownBias, {experts, features});
  op.Reduced(experts).Owe(experts, ObligationKind::kMaskLookup);

  const bool routes = call.allowed.contains(ObligationKind::kRouteTokens);
  const Dim arrived = routes ? op.Routed(tokens, experts) : tokens;
  const ExpertDims d = {
      tokens,
      arrived,
      choices,
      experts,
      features,
      activated,
      call.DTypeOf(0),
      static_cast<double>(op.SizeOf(choices)) /
          static_cast<double>(std::max<int64_t>(op.SizeOf(experts), 1))};
  HoldExpertRows(d, op);
  if (routes) RouteTokens(d, call.DTypeOf(kWeights), op);

  const auto routed = [&](int64_t width) {
    const int64_t share =
        PerExpert(width, op.SizeOf(choices), op.SizeOf(experts));
    return Dims{experts, arrived, op.WholeDim(share)};
  };
  // The first matrices' gradient stands for the flops of both.
  op.Contracts(routed(AddSizes(op.SizeOf(raised), op.SizeOf(activated))) +
               features);
  op.Output({tokens, features});
  // The memory that the first products take until the gradient reads them.
  return op.Output(routed(op.SizeOf(raised))).Build();
}

template <bool kFlat>
void AddDispatch(RuleRegistry& registry, const char* op) {
  registry.Add(
      {.op = op,
       .inputs = "x, gate_logits, corr_bias?",
       .outputs = "y, combine_weights, scatter_index, expert_offset, expert_id",
       .attrs = {Int("k"), Int("capacity"), Bool("use_pad")},
       .signature = Dispatch<kFlat>},
      {.inputs = "combine_weights, scatter_index, expert_id, y_grad, "
                 "combine_weights_grad",
       .outputs = "x_grad, gate_logits_grad",
       .recover = UndoDispatch<kFlat>});
}

}  // namespace

void AddExpertRules(RuleRegistry& registry) {
  AddDispatch<true>(registry, "moe_gate_dispatch");
  AddDispatch<false>(registry, "moe_gate_dispatch_auto");
  Rule combine = {.op = "moe_combine_auto",
                  .inputs = "x, combine_weights, scatter_index",
                  .outputs = "y",
                  .signature = Combine};
  registry.Add(combine, {});
  combine.op = "moe_combine";
  registry.Add(combine, {.outputs = "x_grad, combine_weights_grad"});
  registry.Add({.op = "moe_experts",
                .inputs = "x, up, down, expert_id, combine_weights, up_bias?, "
                          "down_bias?",
                .outputs = "y, reserve_space",
                .attrs = {Bool("transpose_weight", false)},
                .signature = Experts},
               {.inputs = "x, up, down, expert_id, combine_weights, up_bias?, "
                          "down_bias?, reserve_space, y_grad",
                .outputs = "x_grad, up_grad, down_grad, combine_weights_grad, "
                           "up_bias_grad?, down_bias_grad?"});
}

}  // namespace shardplan
