// Ops in which each result depends on all of one axis.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Declares the input, whole along `axis`.
absl::StatusOr<Dims> AlongAxis(const OpCall& call, SignatureBuilder& op) {
  ASSIGN_OR_RETURN(const AxisSet axis,
                   call.Axes("axis", {call.attrs.Int("axis")}, call.Rank(0)));
  Dims x = op.Input(0);
  op.KeepWhole(x, axis);
  return x;
}

absl::StatusOr<Signature> Softmax(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Dims x, AlongAxis(call, op));
  return op.Output(x).Build();
}

// A running sum needs all of its axis, but commutes with a pending sum.
absl::StatusOr<Signature> Cumsum(const OpCall& call) {
  SignatureBuilder op(call);
  op.LinearIn({0});
  if (call.attrs.Bool("flatten")) {
    return op.Output(op.WholeDim(ElementCount(call.ShapeOf(0)))).Build();
  }
  ASSIGN_OR_RETURN(const Dims x, AlongAxis(call, op));
  return op.Output(x).Build();
}

absl::StatusOr<Signature> ValuesAndIndices(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Dims x, AlongAxis(call, op));
  const bool typed = call.attrs.Has("dtype");
  return op.Output(x)
      .Output(x, typed ? call.attrs.Type("dtype") : DType::kInt64)
      .Build();
}

absl::StatusOr<Signature> TopK(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(Dims out, AlongAxis(call, op));
  ASSIGN_OR_RETURN(const int64_t k, call.IntAtLeast("k", 1));
  int64_t available = 1;
  if (!out.empty()) {
    Dim& searched = out[call.attrs.Int("axis")];
    available = op.SizeOf(searched);
    searched = op.WholeDim(k);
  }
  if (available != kUnknownSize && k > available) {
    return call.BadInt("k", "at most the axis's size, ", available);
  }
  return op.Output(out).Output(out, DType::kInt64).Build();
}

}  // namespace

void AddScanRules(RuleRegistry& registry) {
  const AttrSpec axis = Int("axis", -1);
  for (const char* op : {"softmax", "log_softmax"}) {
    registry.Add({.op = op, .attrs = {axis}, .signature = Softmax},
                 {.inputs = "out, out_grad"});
  }
  registry.Add({.op = "cumsum",
                .attrs = {axis, Bool("flatten", false),
                          Bool("exclusive", false), Bool("reverse", false)},
                .signature = Cumsum},
               {.shape_only = "x"});
  for (const char* op : {"cummax", "cummin"}) {
    registry.Add({.op = op,
                  .outputs = "out, indices",
                  .attrs = {axis, Type("dtype", "int64")},
                  .signature = ValuesAndIndices},
                 {.inputs = "x, indices, out_grad", .shape_only = "x"});
  }
  registry.Add(
      {.op = "argsort",
       .outputs = "out, indices",
       .attrs = {axis, Bool("descending", false), Bool("stable", false)},
       .signature = ValuesAndIndices},
      {.inputs = "indices, x, out_grad", .shape_only = "x"});
  registry.Add({.op = "topk",
                .outputs = "out, indices",
                .attrs = {Int("k", 1), axis, Bool("largest", true),
                          Bool("sorted", true)},
                .signature = TopK},
               {.inputs = "x, indices, out_grad", .shape_only = "x"});
}

}  // namespace shardplan
