// Ops whose results depend on all of the data, and fallbacks for any op.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

absl::StatusOr<Signature> Nonzero(const OpCall& call) {
  SignatureBuilder op(call);
  return op.Output(op.WholeDims({kUnknownSize, call.Rank(0)}), DType::kInt64)
      .Build();
}

absl::StatusOr<Signature> Unique(const OpCall& call) {
  const auto axes = call.attrs.Ints("axis");
  if (axes.size() > 1) return call.BadInts("axis", "at most one entry");
  SignatureBuilder op(call);
  const Dim found = op.WholeDim(kUnknownSize);
  Dims out = found;
  int64_t searched = ElementCount(call.ShapeOf(0));
  if (!axes.empty()) {
    ASSIGN_OR_RETURN(const int axis, call.Axis("axis", axes[0], call.Rank(0)));
    out = op.WholeDims(call.ShapeOf(0)).With(axis, found);
    searched = call.Size(0, axis);
  }
  const std::optional<DType> index = call.attrs.Type("dtype");
  return op.Output(out)
      .OutputIf(call.attrs.Bool("return_index"), found, index)
      .OutputIf(call.attrs.Bool("return_inverse"), op.WholeDim(searched), index)
      .OutputIf(call.attrs.Bool("return_counts"), found, index)
      .Build();
}

// Knows nothing of the op, except perhaps that dim 0 of every tensor is a
// batch.
template <bool kBatched>
absl::StatusOr<Signature> Fallback(const OpCall& call) {
  if (call.outputs.empty()) {
    return Invalid("outputs: got none, but ", call.op,
                   " cannot infer their shapes");
  }
  SignatureBuilder op(call);
  const int64_t rows = call.Rank(0) > 0 ? call.Size(0, 0) : 1;
  const Dim batch = op.NewDim(rows > 1 ? rows : kUnknownSize);
  const auto dims_of = [&](ShapeView shape) {
    if (!kBatched || shape.empty()) return op.WholeDims(shape);
    return op.Resized(batch, shape[0]) + op.WholeDims(shape.subspan(1));
  };
  for (int i = 0; i < call.input_count(); ++i) {
    op.Expect(i, dims_of(call.ShapeOf(i)));
  }
  for (const Argument& output : call.outputs) {
    op.OutputIf(output.present, dims_of(output.shape), output.dtype);
  }
  return op.Build();
}

}  // namespace

void AddOpaqueRules(RuleRegistry& registry) {
  registry.Add({.op = "nonzero", .inputs = "condition", .signature = Nonzero});
  registry.Add(
      {.op = "unique",
       .outputs = "out, indices?, inverse?, counts?",
       .attrs = {Bool("return_index", false), Bool("return_inverse", false),
                 Bool("return_counts", false), Ints("axis", {}),
                 Type("dtype", "int64"), Bool("is_sorted", false)},
       .signature = Unique});
  registry.Add({"replicated", "inputs[]", "outputs[]", {}, Fallback<false>});
  registry.Add(
      {"default_data_parallel", "inputs[]", "outputs[]", {}, Fallback<true>});
  registry.AddAlias("default_", "default_data_parallel");
}

}  // namespace shardplan
