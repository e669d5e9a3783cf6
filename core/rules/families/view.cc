// Ops that reorder or repeat a tensor's dims, or pass it on as it is.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Attribute `perm` as non-negative axes of input 0.
absl::StatusOr<IntList> Permutation(const OpCall& call) {
  const auto perm = call.attrs.Ints("perm");
  const int rank = call.Rank(0);
  if (std::ssize(perm) != rank) {
    return call.BadInts("perm", "an axis for each of the ", rank, " dims");
  }
  RETURN_IF_ERROR(call.Axes("perm", perm, rank).status());
  IntList axes;
  for (const int64_t axis : perm) axes.push_back(axis < 0 ? axis + rank : axis);
  return axes;
}

absl::StatusOr<Signature> Transpose(const OpCall& call) {
  ASSIGN_OR_RETURN(const IntList axes, Permutation(call));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  Dims out;
  for (const int64_t axis : axes) out.push_back(x[axis]);
  return op.Output(out).Moves().View().Build();
}

absl::StatusOr<TensorSpecs> UndoTranspose(const OpCall& call) {
  ASSIGN_OR_RETURN(const IntList axes, Permutation(call));
  TensorSpec x = Like(call.inputs[0]);
  for (int i = 0; i < call.Rank(0); ++i) x.shape[axes[i]] = call.Size(0, i);
  return TensorSpecs{x};
}

// The shape that attribute `name` expands x to: -1 keeps a size. If it is
// empty, that of `lender`.
absl::StatusOr<Shape> TargetShape(const OpCall& call, absl::string_view name,
                                  ShapeView lender) {
  const auto given = call.attrs.Ints(name);
  if (given.empty()) return Shape(lender.begin(), lender.end());
  if (std::ssize(given) > kMaxTensorRank.value) {
    return PastLimit(absl::StrCat("attrs.", name), given.size(), "dims",
                     kMaxTensorRank);
  }
  Shape target(given.begin(), given.end());
  const int added = static_cast<int>(target.size()) - call.Rank(0);
  for (int axis = 0; axis < std::ssize(target); ++axis) {
    if (target[axis] == -1 && axis >= added) {
      target[axis] = call.Size(0, axis - added);
    } else if (target[axis] < 0) {
      return call.BadInts(name, "sizes, or -1 for a dim that x has");
    }
  }
  return target;
}

// Without a target, a gradient takes out_grad's shape.
ShapeView ResultShape(const OpCall& call) {
  return call.HasOutput(0) ? call.outputs[0].shape : call.ShapeOf(0);
}

absl::StatusOr<Signature> Expand(const OpCall& call) {
  ASSIGN_OR_RETURN(const Shape target,
                   TargetShape(call, "shape", ResultShape(call)));
  SignatureBuilder op(call);
  const Dims out = op.NewDims(target);
  return op.ExpectBroadcast(0, out).Output(out).Moves().View().Shaped().Build();
}

absl::StatusOr<Signature> ExpandAs(const OpCall& call) {
  ASSIGN_OR_RETURN(
      const Shape target,
      TargetShape(call, "target_shape",
                  call.Has(1) ? call.ShapeOf(1) : ResultShape(call)));
  SignatureBuilder op(call);
  const Dims out = op.NewDims(target);
  op.ExpectBroadcast(0, out).Expect(1, out).ShapeOnly(1).Output(out);
  op.Shaped(!call.Has(1) || !call.attrs.Ints("target_shape").empty());
  return op.LinearIn({0}, kEveryKind).View().Build();
}

absl::StatusOr<Signature> Tile(const OpCall& call) {
  const auto repeats = call.attrs.Ints("repeat_times");
  if (std::ssize(repeats) > kMaxTensorRank.value) {
    return PastLimit("attrs.repeat_times", repeats.size(), "dims",
                     kMaxTensorRank);
  }
  SignatureBuilder op(call);
  Dims out = op.Input(0);
  while (out.size() < std::ssize(repeats)) out = op.NewDim(1) + out;
  int axis = -static_cast<int>(repeats.size());
  for (const int64_t times : repeats) {
    if (times < 1) return call.BadInts("repeat_times", "counts of 1 or more");
    Dim& dim = out[axis++];
    if (times == 1) continue;
    dim = op.KeepWhole(dim).WholeDim(MultiplySizes(op.SizeOf(dim), times));
  }
  return op.Output(out).Build();
}

absl::StatusOr<Signature> StopGradient(const OpCall& call) {
  SignatureBuilder op(call);
  return op.Elementwise().Moves().View().Detached(0).Build();
}

}  // namespace

void AddViewRules(RuleRegistry& registry) {
  registry.Add({.op = "stop_gradient", .signature = StopGradient});
  registry.Add(
      {.op = "transpose", .attrs = {Ints("perm")}, .signature = Transpose},
      {.inputs = "out_grad", .recover = UndoTranspose});
  registry.Add(
      {.op = "expand", .attrs = {Ints("shape", {})}, .signature = Expand},
      {.shape_only = "x", .sums = true});
  registry.Add({.op = "expand_as",
                .inputs = "x, y?",
                .attrs = {Ints("target_shape", {})},
                .signature = ExpandAs},
               {.inputs = "x, out_grad",
                .outputs = "x_grad",
                .shape_only = "x",
                .sums = true});
  registry.Add(
      {.op = "tile", .attrs = {Ints("repeat_times", {})}, .signature = Tile},
      {.shape_only = "x", .lead = Lead::kGradients});
  registry.AddAlias("expand_as_v2", "expand_as");
  registry.AddAlias("transpose2", "transpose", {{"perm", "axis"}});
}

}  // namespace shardplan
