// Losses over classes. With the classes cut, the kernel exchanges each row's
// maximum and sums itself, so the loss is not partial.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Declares the loss. The gradient has all that it needs from the forward op.
SignatureBuilder& WithLoss(SignatureBuilder& op, Dim classes, const Dims& loss,
                           DType dtype) {
  constexpr ObligationKind kOwed = ObligationKind::kKernelCommunicates;
  for (const absl::string_view what : {"maximum", "sum", "picked"}) {
    op.Exchanges({Exchange::Kind::kAllReduce,
                  what,
                  {KernelPass::kForward, loss, dtype, 1, kOwed}});
  }
  return op.Owe(classes, kOwed).Output(loss, dtype);
}

absl::StatusOr<Signature> CrossEntropy(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  SignatureBuilder op(call);
  const Dims logits = op.Input(0);
  const Dims loss = logits.With(axis, op.NewDim(1));
  const bool soft = call.attrs.Bool("soft_label");
  op.Avoid(logits[axis]).Expect(1, soft ? logits : loss).Output(logits);
  return WithLoss(op, logits[axis], loss,
                  soft ? call.Promoted() : call.DTypeOf(0))
      .Build();
}

// These kernels are built for cut classes. They find a shard's first class as
// rank times width, so the shards must be equal.
absl::StatusOr<Signature> ParallelCrossEntropy(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  RETURN_IF_ERROR(call.CheckRank(1, call.Rank(0)));
  const bool multi_label = call.attrs.Has("sum_multi_label_loss");
  SignatureBuilder op(call);
  const Dims logits = op.Input(0);
  const Dims labels =
      logits.With(-1, op.NewDim(multi_label ? call.Size(1, -1) : 1));
  op.Even(logits[-1]).Expect(1, labels).Output(logits).Separate();
  if (multi_label) op.Expect(2, labels);
  const bool summed = call.attrs.Flag("sum_multi_label_loss");
  return WithLoss(op, logits[-1],
                  summed ? labels.With(-1, op.NewDim(1)) : labels,
                  call.DTypeOf(0))
      .Build();
}

// A language model's head and its loss. The kernel works through the tokens in
// chunks, so the whole logits never exist. Each row's logsumexp lets a shard of
// the classes find its gradients without the other shards.
absl::StatusOr<Signature> LinearCrossEntropy(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  RETURN_IF_ERROR(call.CheckRank(1, 2));
  ASSIGN_OR_RETURN(const int64_t chunks, call.IntAtLeast("chunks", 1));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim classes = op.NewDim(call.Size(1, 0));
  const Dims loss = x.With(-1, op.NewDim(1));
  op.KeepWhole(x[-1]).Expect(1, {classes, x[-1]}).Expect(2, loss);
  op.Contracts(x + classes);
  // One chunk's logits, and as many values again for their softmax or gradient.
  for (const KernelPass pass : {KernelPass::kForward, KernelPass::kBackward}) {
    op.Holds({pass, x.With(-1, classes), DType::kFloat32,
              2 / static_cast<double>(chunks)});
  }
  return WithLoss(op, classes, loss, DType::kFloat32)
      .Output(loss, DType::kFloat32)
      .Build();
}

// Without a prior, the kernel divides epsilon by the number of classes. Its
// gradient only scales.
template <KernelPass kPass>
absl::StatusOr<Signature> LabelSmooth(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  RETURN_IF_ERROR(call.CheckRank(1, 1, 2));
  SignatureBuilder op(call);
  const Dims label = op.Input(0);
  if (kPass == KernelPass::kForward && !call.Has(1) &&
      call.attrs.Float("epsilon") != 0) {
    op.Owe(label[-1], ObligationKind::kGlobalCount);
  }
  op.ExpectBroadcast(1, op.NewDim(1), label[-1]);
  return op.Output(label, call.Promoted()).Build();
}

}  // namespace

void AddLossRules(RuleRegistry& registry) {
  const AttrSpec ignored = Int("ignore_index", -100);
  const AttrSpec ring = Int("ring_id", 0);
  const AttrSpec rank = Int("rank", 0);
  const AttrSpec ranks = Int("nranks", 0);
  registry.Add(
      {.op = "cross_entropy_with_softmax",
       .inputs = "input, label",
       .outputs = "softmax, loss",
       .attrs = {Bool("soft_label", false), Bool("use_softmax", true),
                 Bool("numeric_stable_mode", true), ignored, Int("axis", -1)},
       .signature = CrossEntropy},
      {.inputs = "label, softmax, loss_grad", .outputs = "input_grad"});
  registry.Add(
      {.op = "c_softmax_with_cross_entropy",
       .inputs = "logits, label",
       .outputs = "softmax, loss",
       .attrs = {ignored, ring, rank, ranks},
       .signature = ParallelCrossEntropy},
      {.inputs = "softmax, label, loss_grad", .outputs = "logits_grad"});
  registry.Add({.op = "c_softmax_with_multi_label_cross_entropy",
                .inputs = "logits, label, smooth_weight",
                .outputs = "softmax, loss",
                .attrs = {ignored, Bool("sum_multi_label_loss", true), ring,
                          rank, ranks},
                .signature = ParallelCrossEntropy},
               {.inputs = "softmax, label, smooth_weight, loss_grad",
                .outputs = "logits_grad"});
  registry.Add({.op = "linear_cross_entropy",
                .inputs = "x, weight, label",
                .outputs = "loss, softmax_lse",
                .attrs = {ignored, Int("chunks", 8)},
                .signature = LinearCrossEntropy},
               {.inputs = "x, weight, label, softmax_lse, loss_grad",
                .outputs = "x_grad, weight_grad"});
  registry.Add({.op = "label_smooth",
                .inputs = "label, prior_dist?",
                .attrs = {Float("epsilon", 0)},
                .signature = LabelSmooth<KernelPass::kForward>},
               {.inputs = "out_grad",
                .outputs = "label_grad",
                .forward_signature = LabelSmooth<KernelPass::kBackward>});
  registry.AddAlias("softmax_with_cross_entropy", "cross_entropy_with_softmax");
}

}  // namespace shardplan
