// Attention and rotary embeddings. Paddle's ops work on [batch, position, head,
// width], and PyTorch's attention on [batch, head, position, width].
#include <algorithm>
#include <optional>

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
  Dim batch, queries, keys, heads, key_heads, width, value_width;

  Dims PerQuery() const { return {batch, heads, queries}; }
};

// What sets the ops of the two frameworks apart.
struct Convention {
  int head_axis;
  // Whether a causal mask aligns the last query with the last key, rather than
  // the first with the first.
  bool aligns_ends;
  bool has_lse;  // Whether softmax_lse is a result.
};
constexpr Convention kPaddle = {2, true, true};
constexpr Convention kPyTorch = {1, false, false};

// The share of the scores that a causal mask leaves: half, if they are square.
double CausalShare(int64_t queries, int64_t keys, Convention convention) {
  if (queries <= 0 || keys <= 0) return 0.5;
  const double triangle = 0.5 * static_cast<double>(std::min(queries, keys)) /
                          static_cast<double>(std::max(queries, keys));
  return (queries <= keys) == convention.aligns_ends ? 1 - triangle : triangle;
}

// The share of the scores that the op computes. A window hides what a causal
// mask would leave if the last `window` keys were not there.
double VisitedShare(int64_t queries, int64_t keys, bool causal, int64_t window,
                    Convention convention) {
  if (!causal) return 1;
  const double share = CausalShare(queries, keys, convention);
  if (window == 0 || window >= keys || queries <= 0) return share;
  const int64_t older = keys - window;
  return share - CausalShare(queries, older, convention) *
                     static_cast<double>(older) / static_cast<double>(keys);
}

// One of the two matmuls runs along the keys' width, and one along the values'.
double MeanWidthShare(int64_t width, int64_t value_width) {
  if (width <= 0 || value_width < 0) return 1;
  return 0.5 +
         0.5 * static_cast<double>(value_width) / static_cast<double>(width);
}

// Later queries see more keys. If a process swaps the second half of its
// queries with its mirror, it has chunks 2r and 2n - 1 - 2r of 2n, so that all
// n processes do the same work.
void BalanceQueries(const AttentionDims& d, DType dtype, Convention convention,
                    SignatureBuilder& op) {
  using enum KernelPass;
  constexpr ObligationKind kOwed = ObligationKind::kBalanceQueries;
  const auto swap = [&](KernelPass pass, absl::string_view what, Dim width,
                        DType type, std::optional<int> output = {}) {
    const Dims dims = d.PerQuery() + width;
    op.Exchanges({Exchange::Kind::kPermute,
                  what,
                  {pass, dims, type, 0.5, kOwed},
                  output});
  };
  const auto swap_results = [&](KernelPass pass) {
    swap(pass, "out", d.value_width, dtype);
    if (convention.has_lse) {
      swap(pass, "softmax_lse", op.NewDim(1), DType::kFloat32);
    }
  };
  for (const KernelPass pass : {kForward, kBackward}) {
    swap(pass, "q", d.width, dtype);
    swap_results(pass);
  }
  swap(kBackward, "out_grad", d.value_width, dtype);
  swap(kBackward, "q_grad", d.width, dtype, /*output=*/0);
  op.Owe(d.queries, kOwed);
}

// Keys and values, or their gradients, once for each query head.
void HoldRepeatedHeads(const OpCall& call, const AttentionDims& d,
                       KernelPass pass, SignatureBuilder& op) {
  if (op.SizeOf(d.heads) == op.SizeOf(d.key_heads)) return;
  op.Holds({pass, {d.batch, d.heads, d.keys, d.width}, call.DTypeOf(1)});
  op.Holds({pass, {d.batch, d.heads, d.keys, d.value_width}, call.DTypeOf(2)});
}

// Declares q, k, v and the first output. Each query head must meet its own key
// head, and a softmax needs all keys.
absl::StatusOr<AttentionDims> Attend(const OpCall& call, SignatureBuilder& op,
                                     Convention convention,
                                     int64_t window = 0) {
  for (const int input : {0, 1, 2}) RETURN_IF_ERROR(call.CheckRank(input, 4));
  const int head_axis = convention.head_axis;
  const int position_axis = head_axis == 1 ? 2 : 1;
  const int64_t query_count = call.Size(0, head_axis);
  const int counted = call.Size(1, head_axis) != kUnknownSize ? 1 : 2;
  const int64_t key_count = call.Size(counted, head_axis);
  if (key_count != kUnknownSize && !FormsGroups(query_count, key_count)) {
    return call.BadShape(counted, "a head count that divides q's ",
                         query_count);
  }
  const int64_t length = call.Size(0, position_axis);
  const int64_t key_length = call.Size(1, position_axis);
  const bool causal = call.attrs.Bool("causal");
  const bool balances =
      causal && call.allowed.contains(ObligationKind::kBalanceQueries) &&
      length == key_length && length % 2 == 0;
  const Dim batch = op.NewDim(call.Size(0, 0));
  // Cutting pairs leaves each process two equal halves.
  const Dim queries = balances
                          ? op.Product({op.NewDim(length / 2), op.WholeDim(2)})
                          : op.NewDim(length);
  const Dim keys = op.WholeDim(key_length);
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
  op.Output(layout(queries, heads, value_width));
  op.Attends({batch, queries, keys, heads, width},
             VisitedShare(length, key_length, causal, window, convention) *
                 MeanWidthShare(call.Size(0, 3), call.Size(2, 3)));

  const AttentionDims d = {batch,     queries, keys,       heads,
                           key_heads, width,   value_width};
  if (balances) {
    BalanceQueries(d, call.DTypeOf(0), convention, op);
  } else if (causal) {
    op.KeepWhole(queries);  // The mask depends on each one's global position.
  } else {
    op.Avoid(queries);
  }
  // Fused kernels add up q's gradient in float32, and give each query head its
  // own gradients of k and v before they sum over the groups.
  op.Holds({KernelPass::kBackward, d.PerQuery() + width, DType::kFloat32});
  HoldRepeatedHeads(call, d, KernelPass::kBackward, op);
  return d;
}

// Causal queries could be swapped only together with their rows of a mask.
void DeclareMask(const OpCall& call, int input, const AttentionDims& d,
                 SignatureBuilder& op) {
  op.ExpectBroadcast(input, d.PerQuery() + d.keys);
  const bool has_rows = call.Rank(input) >= 2 && call.Size(input, -2) != 1;
  if (has_rows && call.attrs.Bool("causal")) op.KeepWhole(d.queries);
}

absl::StatusOr<Signature> ScaledDotProductAttention(const OpCall& call) {
  constexpr int kMask = 3;
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const AttentionDims d, Attend(call, op, kPyTorch));
  DeclareMask(call, kMask, d, op);
  // PyTorch's only fused kernel for grouped heads takes neither of these.
  if (call.Has(kMask) || ByteSize(call.DTypeOf(0)) > 2) {
    HoldRepeatedHeads(call, d, KernelPass::kForward, op);
    HoldRepeatedHeads(call, d, KernelPass::kBackward, op);
  }
  const bool drops = call.attrs.Float("dropout") != 0;
  op.OutputIf(drops, op.WholeDim(2), DType::kInt64).Separate();
  return op.Random(drops).Build();
}

// Paddle's GPU kernels round the positions of their by-products up to tiles of
// 128. Its programs state that for softmax, but not for softmax_lse, so the
// caller's own tensor decides. Padded shards are no blocks of a padded whole.
Dim StoredPositions(const OpCall& call, SignatureBuilder& op, Dim positions,
                    int output, size_t axis, bool in_tiles) {
  constexpr int64_t kTile = 128;
  const int64_t size = op.SizeOf(positions);
  const bool given =
      call.HasOutput(output) && axis < call.outputs[output].shape.size();
  const int64_t stated =
      given ? call.outputs[output].shape[axis] : kUnknownSize;
  if (stated != kUnknownSize) in_tiles = stated != size && stated % kTile == 0;
  if (!in_tiles) return positions;
  return op.KeepWhole(positions).WholeDim(
      size == kUnknownSize ? size
                           : MultiplySizes(CeilDivide(size, kTile), kTile));
}

// Declares q, k, v and all outputs of Paddle's ops.
absl::StatusOr<AttentionDims> Flash(const OpCall& call, SignatureBuilder& op,
                                    int64_t window = 0) {
  ASSIGN_OR_RETURN(const AttentionDims d, Attend(call, op, kPaddle, window));
  constexpr int kSoftmax = 1, kLse = 2;
  if (call.attrs.Bool("return_softmax")) {
    op.KeepWhole(d.queries);
    op.Output({d.batch, d.heads,
               StoredPositions(call, op, d.queries, kSoftmax, 2, true),
               StoredPositions(call, op, d.keys, kSoftmax, 3, true)});
  } else {
    op.OutputIf(false, {});
  }
  op.Output(
      {d.batch, d.heads, StoredPositions(call, op, d.queries, kLse, 2, false)},
      DType::kFloat32);
  op.Output(op.WholeDim(2), DType::kInt64).Separate();
  op.Random(call.attrs.Float("dropout") != 0 && !call.attrs.Bool("is_test"));
  return d;
}

absl::StatusOr<Signature> FlashAttention(const OpCall& call) {
  const int64_t window = call.attrs.Int("window");
  if (window < 0 || (window > 0 && !call.attrs.Bool("causal"))) {
    return Invalid("attrs.window: got ", window, ", but ", call.op,
                   " needs 0, or with causal a positive number of keys");
  }
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const AttentionDims d, Flash(call, op, window));
  DeclareMask(call, /*input=*/4, d, op);
  return op.Build();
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
  op.ExpectBroadcast(kPositionIds, batch, positions);
  if (call.Has(kPositionIds)) op.Avoid(positions);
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
  const auto with_window = [](AttrSpecs specs) {
    specs.push_back(Int("window", 0));
    return specs;
  };
  const char* const outputs = "out, softmax, softmax_lse, seed_offset";
  registry.Add(
      {"flash_attn", "q, k, v, fixed_seed_offset?, attn_mask?", outputs,
       with_window(attrs), FlashAttention},
      {.inputs = "q, k, v, out, softmax_lse, seed_offset, attn_mask?, out_grad",
       .outputs = "q_grad, k_grad, v_grad",
       .attrs = with_window(gradient_attrs)});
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
