// Ops that pick, pad, join or split by position. A shard does not know its
// position, so the axes that they touch stay whole.
#include <algorithm>

#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// How many of `size` elements start:end:step picks, with ends clamped.
int64_t PickedCount(int64_t size, int64_t start, int64_t end, int64_t step) {
  if (size == kUnknownSize) return kUnknownSize;
  const int64_t least = step > 0 ? 0 : -1;
  const auto clamp = [&](int64_t index) {
    return std::clamp(index < 0 ? index + size : index, least, size + least);
  };
  const int64_t span = (clamp(end) - clamp(start)) * (step > 0 ? 1 : -1);
  return span <= 0 ? 0 : CeilDivide(span, std::abs(std::max(step, -span)));
}

// A range that covers an axis covers each of its shards too.
Dim Pick(SignatureBuilder& op, Dim dim, int64_t start, int64_t end,
         int64_t step) {
  const int64_t size = op.SizeOf(dim);
  const int64_t count = PickedCount(size, start, end, step);
  if (count != size || size == kUnknownSize || step != 1) {
    return op.KeepWhole(dim).WholeDim(count);
  }
  op.Avoid(dim);
  return dim;
}

absl::StatusOr<Signature> Slice(const OpCall& call) {
  const bool strided = call.attrs.Has("strides");
  const auto axes = call.attrs.Ints("axes");
  RETURN_IF_ERROR(call.Axes("axes", axes, call.Rank(0)).status());
  for (const char* name : {"starts", "ends", strided ? "strides" : "axes"}) {
    if (call.attrs.Ints(name).size() != axes.size()) {
      return call.BadInts(name, "one entry for each of the ", axes.size(),
                          " axes");
    }
  }
  SignatureBuilder op(call);
  Dims out = op.Input(0);
  for (size_t i = 0; i < axes.size(); ++i) {
    ASSIGN_OR_RETURN(const int axis, call.Axis("axes", axes[i], out.size()));
    const int64_t step = strided ? call.attrs.Ints("strides")[i] : 1;
    if (step == 0) return call.BadInts("strides", "steps other than 0");
    out[axis] = Pick(op, out[axis], call.attrs.Ints("starts")[i],
                     call.attrs.Ints("ends")[i], step);
  }
  ASSIGN_OR_RETURN(
      const AxisSet dropped,
      call.Axes("decrease_axis", call.attrs.Ints("decrease_axis"), out.size()));
  for (int axis = out.size() - 1; axis >= 0; --axis) {
    if (!dropped.contains(axis)) continue;
    if (!SizesMatch(op.SizeOf(out[axis]), 1)) {
      return call.BadInts("decrease_axis", "size 1 there, not ",
                          op.SizeOf(out[axis]));
    }
    out = out.Without(axis);
  }
  return op.Output(out).Build();
}

absl::StatusOr<Signature> ViewSlice(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  ASSIGN_OR_RETURN(const int64_t begin, call.IntAtLeast("begin_idx", 0));
  ASSIGN_OR_RETURN(const int64_t end, call.IntAtLeast("end_idx", begin));
  if (call.Size(0, 0) != kUnknownSize && end > call.Size(0, 0)) {
    return call.BadInt("end_idx", "at most the row count, ", call.Size(0, 0));
  }
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  return op.KeepWhole(x[0]).Output(x.With(0, op.WholeDim(end - begin))).Build();
}

absl::StatusOr<Signature> Pad(const OpCall& call) {
  const auto paddings = call.attrs.Ints("paddings");
  if (paddings.size() != 2 * call.ShapeOf(0).size()) {
    return call.BadInts("paddings", "a pair for each of the ", call.Rank(0),
                        " dims");
  }
  SignatureBuilder op(call);
  Dims out = op.Input(0);
  for (int axis = 0; axis < out.size(); ++axis) {
    const auto pair = paddings.subspan(2 * static_cast<size_t>(axis), 2);
    if (pair[0] < 0 || pair[1] < 0) {
      return call.BadInts("paddings", "widths of 0 or more");
    }
    const int64_t added = AddSizes(pair[0], pair[1]);
    if (added == 0) continue;
    op.KeepWhole(out[axis]);
    out[axis] = op.WholeDim(AddSizes(call.Size(0, axis), added));
  }
  return op.Output(out).Build();
}

absl::StatusOr<Signature> Roll(const OpCall& call) {
  const auto axes = call.attrs.Ints("axis");
  const size_t shifts = call.attrs.Ints("shifts").size();
  if (axes.empty() ? shifts > 1 : shifts != axes.size()) {
    return call.BadInts("shifts", "one per axis, or one if axis is empty");
  }
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  if (axes.empty()) op.KeepWhole(x);
  for (const int64_t given : axes) {
    ASSIGN_OR_RETURN(const int axis, call.Axis("axis", given, x.size()));
    op.KeepWhole(x[axis]);
  }
  return op.Output(x).Build();
}

absl::StatusOr<Signature> Triangle(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 2));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  return op.KeepWhole(x.From(-2)).Output(x).Build();
}

absl::StatusOr<Signature> Concat(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  SignatureBuilder op(call);
  Dims dims = op.NewDims(call.ShapeOf(0));
  int64_t total = 0;
  for (int i = 0; i < call.input_count(); ++i) {
    RETURN_IF_ERROR(call.CheckRank(i, dims.size()));
    dims[axis] = op.WholeDim(call.Size(i, axis));
    total = AddSizes(total, call.Size(i, axis));
    op.Expect(i, dims);
  }
  op.Output(dims.With(axis, op.WholeDim(total)), call.Promoted());
  return op.Moves().Build();
}

absl::StatusOr<Signature> Stack(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0) + 1));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  for (int i = 1; i < call.input_count(); ++i) op.Expect(i, x);
  const Dim stacked = op.WholeDim(call.input_count());
  op.Output(x.Before(axis) + stacked + x.From(axis), call.Promoted());
  return op.Moves().Build();
}

absl::Status CheckPieceCount(absl::string_view field, int64_t count) {
  if (count <= kMaxOperands.value) return absl::OkStatus();
  return PastLimit(field, count, "outputs", kMaxOperands);
}

// The axis of input 0 that has an output for each of its indices.
absl::StatusOr<int> UnboundAxis(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  if (call.Size(0, axis) < 1) {
    return call.BadShape(0, "a known size of 1 or more along axis ", axis);
  }
  RETURN_IF_ERROR(CheckPieceCount("inputs[0].shape", call.Size(0, axis)));
  return axis;
}

absl::StatusOr<TensorSpecs> UndoStack(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, UnboundAxis(call));
  TensorSpec piece = Like(call.inputs[0]);
  piece.shape.erase(piece.shape.begin() + axis);
  return TensorSpecs(call.Size(0, axis), piece);
}

absl::StatusOr<Signature> Unbind(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, UnboundAxis(call));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dims piece = x.Without(axis);
  for (int64_t i = 0; i < call.Size(0, axis); ++i) op.Output(piece);
  return op.KeepWhole(x[axis]).Moves().Build();
}

absl::StatusOr<Signature> SplitInto(const OpCall& call, int axis,
                                    ShapeView sizes) {
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  for (const int64_t size : sizes) op.Output(x.With(axis, op.WholeDim(size)));
  return op.KeepWhole(x[axis]).Moves().Build();
}

absl::StatusOr<Signature> SplitEvenly(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  ASSIGN_OR_RETURN(const int64_t count, call.IntAtLeast("num", 1));
  RETURN_IF_ERROR(CheckPieceCount("attrs.num", count));
  const int64_t total = call.Size(0, axis);
  if (!Divides(count, total)) return call.BadInt("num", "a divisor of ", total);
  return SplitInto(call, axis, Shape(count, DivideSize(total, count)));
}

absl::StatusOr<Signature> Split(const OpCall& call) {
  // The legacy op of this name does the work of split_with_num too.
  if (call.attrs.Int("num") != 0) {
    if (call.attrs.Ints("sections").empty()) return SplitEvenly(call);
    return call.BadInt("num", "0 if it is given sections");
  }
  ASSIGN_OR_RETURN(const int axis, call.Axis("axis", call.Rank(0)));
  const auto sections = call.attrs.Ints("sections");
  RETURN_IF_ERROR(CheckPieceCount("attrs.sections", sections.size()));
  Shape sizes(sections.begin(), sections.end());
  int64_t stated = 0;
  int64_t* open = nullptr;
  for (int64_t& size : sizes) {
    if (size < -1 || (size == -1 && open != nullptr)) {
      return call.BadInts("sections", "sizes of 0 or more, and at most one -1");
    }
    if (size == -1) open = &size;
    if (size != -1) stated = AddSizes(stated, size);
  }
  const int64_t total = call.Size(0, axis);
  if (total != kUnknownSize && open != nullptr && stated <= total) {
    *open = total - stated;
  } else if (sizes.empty() || !SizesMatch(stated, total)) {
    return call.BadInts("sections", "sizes that add up to ", total);
  }
  return SplitInto(call, axis, sizes);
}

}  // namespace

void AddSliceRules(RuleRegistry& registry) {
  // No gradient here reads its op's input values.
  const auto add = [&](const char* op, const char* input, const char* output,
                       const AttrSpecs& attrs,
                       const SignatureFunction& signature) {
    registry.Add({op, input, output, attrs, signature}, {.shape_only = input});
  };
  add("slice", "input", "out",
      {Ints("axes"), Ints("starts"), Ints("ends"), Ints("infer_flags", {}),
       Ints("decrease_axis", {})},
      Slice);
  add("strided_slice", "x", "out",
      {Ints("axes"), Ints("starts"), Ints("ends"), Ints("strides"),
       Ints("infer_flags", {}), Ints("decrease_axis", {})},
      Slice);
  add("view_slice", "input", "out", {Int("begin_idx"), Int("end_idx")},
      ViewSlice);
  add("pad", "x", "out", {Ints("paddings"), Scalar("pad_value")}, Pad);
  add("roll", "x", "out", {Ints("shifts", {}), Ints("axis", {})}, Roll);
  add("tril_triu", "x", "out", {Int("diagonal", 0), Bool("lower", false)},
      Triangle);
  add("concat", "x[]", "out", {Int("axis", 0)}, Concat);
  add("split", "x", "out[]", {Ints("sections"), Int("axis"), Int("num", 0)},
      Split);
  add("split_with_num", "x", "out[]", {Int("num"), Int("axis")}, SplitEvenly);
  add("unbind", "input", "out[]", {Int("axis", 0)}, Unbind);
  for (const char* op : {"tril", "triu"}) {
    registry.Add(
        {.op = op, .attrs = {Int("diagonal", 0)}, .signature = Triangle},
        {.inputs = "out_grad"});
  }
  registry.Add({.op = "stack",
                .inputs = "x[]",
                .attrs = {Int("axis", 0)},
                .signature = Stack},
               {.inputs = "out_grad", .recover = UndoStack},
               {.shape_only = "x"});
}

}  // namespace shardplan
