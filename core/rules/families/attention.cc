// Attention and rotary embeddings. Paddle's ops work on [batch, position, head,
// width], and PyTorch's attention on [batch, head, position, width].
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

bool FormsGroups(int64_t query_heads, int64_t key_heads) {
  return key_heads > 0 && Divides(key_heads, query_heads);
}

// Query heads as key heads times a group, so that cuts keep groups together.
Dim GroupedHeads(SignatureBuilder& op, int64_t query_heads, Dim key_heads) {
  return op.Product(
      {key_heads, op.NewDim(DivideSize(query_heads, op.SizeOf(key_heads)))});
}

struct AttentionDims {
  Dim batch, queries, keys, heads, key_heads;
};

// Declares q, k, v and the first output, whose heads lie along `head_axis`.
// Each query head must meet its own key head, and a softmax needs all keys.
absl::StatusOr<AttentionDims> Attend(const OpCall& call, SignatureBuilder& op,
                                     int head_axis) {
  for (const int input : {0, 1, 2}) RETURN_IF_ERROR(call.CheckRank(input, 4));
  const int position_axis = head_axis == 1 ? 2 : 1;
  const int64_t query_count = call.Size(0, head_axis);
  const int counted = call.Size(1, head_axis) != kUnknownSize ? 1 : 2;
  const int64_t key_count = call.Size(counted, head_axis);
  if (key_count != kUnknownSize && !FormsGroups(query_count, key_count)) {
    return call.BadShape(counted, "a head count that divides q's ",
                         query_count);
  }
  const Dim batch = op.NewDim(call.Size(0, 0));
  const Dim queries = op.NewDim(call.Size(0, position_axis));
  const Dim keys = op.WholeDim(call.Size(1, position_axis));
  Dim key_heads = op.NewDim(key_count);
  Dim heads = op.NewDim(query_count);
  if (key_count != kUnknownSize) {
    heads = GroupedHeads(op, query_count, key_heads);
  } else {
    // Whatever the groups are, a cut that divides both counts respects them.
    key_heads = op.Even(heads).Resized(heads, kUnknownSize);
  }
  const Dim width = op.WholeDim(call.Size(0, 3));
  const Dim value_width = op.WholeDim(call.Size(2, 3));
  const auto layout = [&](Dim position, Dim head, Dim last) {
    return head_axis == 1 ? Dims{batch, head, position, last}
                          : Dims{batch, position, head, last};
  };
  op.Expect(0, layout(queries, heads, width));
  op.Expect(1, layout(keys, key_heads, width));
  op.Expect(2, layout(keys, key_heads, value_width));
  op.Attends({batch, queries, keys, heads, width});
  // A causal mask depends on each query's global position.
  op.Avoid(queries);
  if (call.attrs.Bool("causal")) op.KeepWhole(queries);
  op.Output(layout(queries, heads, value_width));
  return AttentionDims{batch, queries, keys, heads, key_heads};
}

absl::StatusOr<Signature> ScaledDotProductAttention(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const AttentionDims d, Attend(call, op, /*head_axis=*/1));
  op.ExpectBroadcast(3, {d.batch, d.heads, d.queries, d.keys});
  const bool drops = call.attrs.Float("dropout") != 0;
  op.OutputIf(drops, op.WholeDim(2), DType::kInt64).Separate();
  return op.Random(drops).Build();
}

// Declares q, k, v and all outputs of Paddle's ops.
absl::StatusOr<AttentionDims> Flash(const OpCall& call, SignatureBuilder& op) {
  ASSIGN_OR_RETURN(const AttentionDims d, Attend(call, op, /*head_axis=*/2));
  const Dims rows = {d.batch, d.heads, d.queries};
  op.OutputIf(call.attrs.Bool("return_softmax"), rows + d.keys);
  op.Output(rows, DType::kFloat32);
  op.Output(op.WholeDim(2), DType::kInt64).Separate();
  op.Random(call.attrs.Float("dropout") != 0 && !call.attrs.Bool("is_test"));
  return d;
}

absl::StatusOr<Signature> FlashAttention(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const AttentionDims d, Flash(call, op));
  return op.ExpectBroadcast(4, {d.batch, d.heads, d.queries, d.keys}).Build();
}

// The mask's bounds are global query positions.
absl::StatusOr<Signature> FlashMaskAttention(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckRank(3, 4));
  const int64_t bounds = call.Size(3, 3);
  if (!SizesMatch(bounds, 1) && bounds != 2 && bounds != 4) {
    return call.BadShape(3, "a last size of 1, 2 or 4");
  }
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const AttentionDims d, Flash(call, op));
  op.ExpectBroadcast(3, {d.batch, d.key_heads}, {d.keys, op.WholeDim(bounds)});
  return op.KeepWhole(d.queries).Build();
}

// Declares sin, cos and position_ids. Positions may be cut only where a shard
// can tell their angles from those.
absl::Status DeclareAngles(const OpCall& call, SignatureBuilder& op, Dim batch,
                           Dim positions, Dim width) {
  constexpr int kSin = 3, kCos = 4, kPositionIds = 5;
  if (call.Has(kSin) != call.Has(kCos)) {
    return Invalid(call.inputs[call.Has(kSin) ? kCos : kSin].Field(),
                   ": got an absent tensor, but ", call.op,
                   " needs both sin and cos, or neither");
  }
  op.ExpectBroadcast(kPositionIds, batch, positions).Avoid(positions);
  if (!call.Has(kSin)) {
    op.KeepWhole(positions);
    return absl::OkStatus();
  }
  const bool flat = call.Rank(kSin) == 2;
  if (!flat && call.Rank(kSin) != 4) return call.BadShape(kSin, "rank 2 or 4");
  const int64_t length = call.Size(kSin, flat ? 0 : 1);
  const bool aligned = !call.Has(kPositionIds) && length != kUnknownSize &&
                       length == op.SizeOf(positions);
  if (!aligned && !call.Has(kPositionIds)) {
    if (length != kUnknownSize && length < op.SizeOf(positions)) {
      return call.BadShape(kSin, "a row for each of the ", op.SizeOf(positions),
                           " positions");
    }
    op.KeepWhole(positions);
  }
  const Dim rows = aligned ? positions : op.WholeDim(length);
  const Dim one = op.NewDim(1);
  const Dims table = flat ? Dims{rows, width} : Dims{one, rows, one, width};
  op.Expect(kSin, table).Expect(kCos, table);
  return absl::OkStatus();
}

// Rotates q, k and v each on its own. Their heads are tied as attention will
// need them.
absl::StatusOr<Signature> Rotary(const OpCall& call) {
  for (const int input : {0, 1, 2}) RETURN_IF_ERROR(call.CheckRank(input, 4));
  const auto heads_of = [&](int input) { return call.Size(input, 2); };
  const int key = call.Has(1) ? 1 : call.Has(2) ? 2 : 0;
  SignatureBuilder op(call);
  const Dims leading = op.NewDims(call.ShapeOf(0).first(2));
  const Dim width = op.WholeDim(call.Size(0, 3));
  const Dim key_heads = op.NewDim(heads_of(key));
  for (const int input : {0, 1, 2}) {
    if (!call.Has(input)) {
      op.OutputIf(false, {});
      continue;
    }
    const int64_t count = heads_of(input);
    Dim heads = key_heads;
    if (input != key) {
      heads = FormsGroups(count, heads_of(key))
                  ? GroupedHeads(op, count, key_heads)
                  : op.Resized(key_heads, count);
    }
    const Dims dims = leading + heads + width;
    op.Independent(heads).Expect(input, dims).Output(dims, call.DTypeOf(input));
  }
  const int time = call.attrs.Bool("time_major") ? 0 : 1;
  RETURN_IF_ERROR(
      DeclareAngles(call, op, leading[1 - time], leading[time], width));
  return op.Build();
}

absl::StatusOr<TensorSpecs> RotatedLikeGradients(const OpCall& call) {
  return TensorSpecs{Like(call.inputs[3]), Like(call.inputs[4]),
                     Like(call.inputs[5])};
}

// Rotates pairs within x's last dim. The tables have a row for each of x's, or
// broadcast, and may be narrower where only a part of it turns.
absl::StatusOr<Signature> RotaryEmbedding(const OpCall& call) {
  for (const int input : {0, 1, 2})
    RETURN_IF_ERROR(call.CheckMinRank(input, 1));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim angles = op.WholeDim(call.Size(1, -1));
  for (const int table : {1, 2})
    op.ExpectBroadcast(table, x.Before(-1), angles);
  return op.KeepWhole(x[-1]).Output(x, call.Promoted()).LinearIn({0}).Build();
}

}  // namespace

void AddAttentionRules(RuleRegistry& registry) {
  const AttrSpecs gradient_attrs = {Float("dropout", 0), Bool("causal", false)};
  const AttrSpecs attrs = {gradient_attrs[0], gradient_attrs[1],
                           Bool("return_softmax", false),
                           Bool("is_test", false), Str("rng_name", "")};
  const char* const outputs = "out, softmax, softmax_lse, seed_offset";
  registry.Add(
      {"flash_attn", "q, k, v, fixed_seed_offset?, attn_mask?", outputs, attrs,
       FlashAttention},
      {.inputs = "q, k, v, out, softmax_lse, seed_offset, attn_mask?, out_grad",
       .outputs = "q_grad, k_grad, v_grad",
       .attrs = gradient_attrs});
  registry.Add({"flashmask_attention",
                "q, k, v, startend_row_indices, fixed_seed_offset?", outputs,
                attrs, FlashMaskAttention},
               {.inputs = "q, k, v, startend_row_indices, out, softmax_lse, "
                          "seed_offset, out_grad",
                .outputs = "q_grad, k_grad, v_grad",
                .attrs = gradient_attrs});
  registry.Add(
      {.op = "fused_rotary_position_embedding",
       .inputs = "q, k?, v?, sin?, cos?, position_ids?",
       .outputs = "out_q, out_k?, out_v?",
       .attrs = {Bool("use_neox_rotary_style", true), Bool("time_major", false),
                 Float("rotary_emb_base", 10000)},
       .signature = Rotary},
      {.inputs =
           "sin?, cos?, position_ids?, out_q_grad, out_k_grad?, out_v_grad?",
       .outputs = "q_grad, k_grad?, v_grad?",
       .recover = RotatedLikeGradients});
  registry.Add({.op = "scaled_dot_product_attention",
                .inputs = "q, k, v, attn_mask?",
                .outputs = "out, seed_offset?",
                .attrs = {gradient_attrs[0], gradient_attrs[1]},
                .signature = ScaledDotProductAttention},
               {.inputs = "q, k, v, attn_mask?, out, seed_offset?, out_grad"});
  registry.Add({.op = "rotary_embedding",
                .inputs = "x, cos, sin",
                .signature = RotaryEmbedding},
               {.outputs = "x_grad", .shape_only = "x"});
  registry.AddAlias("flash_attention", "flash_attn");
}

}  // namespace shardplan
