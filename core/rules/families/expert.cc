// Routing tokens to a mixture of experts, and back.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Tokens compete for each expert's capacity, so routing needs them all. It does
// not depend on their features.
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
  const Dims slots = call.attrs.Bool("use_pad")
                         ? Dims{experts, op.WholeDim(capacity)}
                         : Dims{op.Product({tokens, choices})};
  op.Output(slots + x[1]).Output({tokens, choices}, call.DTypeOf(1));
  op.Output({choices, tokens}, DType::kInt64).Output(experts, DType::kInt64);
  return op.Output({tokens, choices}, DType::kInt64).Build();
}

absl::StatusOr<TensorSpecs> UndoDispatch(const OpCall& call) {
  constexpr int kWeights = 0, kDispatched = 3;
  const bool padded = call.attrs.Bool("use_pad");
  RETURN_IF_ERROR(call.CheckRank(kWeights, 2));
  RETURN_IF_ERROR(call.CheckRank(kDispatched, padded ? 3 : 2));
  const int64_t tokens = call.Size(kWeights, 0);
  const int64_t experts = padded ? call.Size(kDispatched, 0) : kUnknownSize;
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
  op.KeepWhole(rows[0]).Reduced(weights[1]).Avoid(weights[1]);
  return op.Expect(2, weights).Output({weights[0], rows[1]}).Build();
}

}  // namespace

void AddExpertRules(RuleRegistry& registry) {
  registry.Add(
      {.op = "moe_gate_dispatch_auto",
       .inputs = "x, gate_logits, corr_bias?",
       .outputs = "y, combine_weights, scatter_index, expert_offset, expert_id",
       .attrs = {Int("k"), Int("capacity"), Bool("use_pad")},
       .signature = Dispatch},
      {.inputs = "combine_weights, scatter_index, expert_id, y_grad, "
                 "combine_weights_grad",
       .outputs = "x_grad, gate_logits_grad",
       .recover = UndoDispatch});
  registry.Add({.op = "moe_combine_auto",
                .inputs = "x, combine_weights, scatter_index",
                .outputs = "y",
                .signature = Combine},
               {});
}

}  // namespace shardplan
