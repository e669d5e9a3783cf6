// Ops on each element of several tensors, which broadcast.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// The inputs in which an op is linear.
enum class Linear { kNo, kJointly, kInEither, kInDividend };

// Legacy ops and some gradients take Paddle's `axis`: where in the longer
// operand the shorter one starts. At -1 their ends are aligned.
absl::StatusOr<Dims> Align(const OpCall& call, SignatureBuilder& op) {
  if (!call.attrs.Has("axis") || call.attrs.Int("axis") == -1) {
    return op.BroadcastInputs();
  }
  const int longer = call.Rank(0) >= call.Rank(1) ? 0 : 1;
  const int shorter = 1 - longer;
  const int slack = call.Rank(longer) - call.Rank(shorter);
  const int64_t axis = call.attrs.Int("axis");
  if (axis < 0 || axis > slack) return call.BadInt("axis", "-1 to ", slack);
  Shape padded(call.ShapeOf(shorter).begin(), call.ShapeOf(shorter).end());
  padded.resize(call.Rank(longer) - axis, 1);
  Dims dims = op.NewDims(BroadcastShape(call.ShapeOf(longer), padded));
  op.ExpectBroadcast(longer, dims);
  op.ExpectBroadcast(shorter, dims.Before(axis + call.Rank(shorter)));
  return dims;
}

template <Linear kLinear>
absl::StatusOr<Signature> Binary(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Dims dims, Align(call, op));
  if (kLinear == Linear::kJointly) op.LinearInAll();
  if (kLinear == Linear::kInEither) op.LinearIn({0}).LinearIn({1});
  const DType dtype = call.Promoted();
  // An integer quotient would be rounded once for each addend.
  if (kLinear == Linear::kInDividend && IsInexact(dtype)) op.LinearIn({0});
  return op.Output(dims, dtype).Build();
}

absl::StatusOr<Signature> MaskedFill(const OpCall& call) {
  return SignatureBuilder(call).Elementwise().Build();
}

absl::StatusOr<Signature> Compare(const OpCall& call) {
  SignatureBuilder op(call);
  ASSIGN_OR_RETURN(const Dims dims, Align(call, op));
  return op.Output(dims, DType::kBool).Build();
}

absl::StatusOr<Signature> Where(const OpCall& call) {
  return SignatureBuilder(call).Elementwise(call.Promoted(1, 3)).Build();
}

// Stands for any function of one element of each operand. Its `name` says
// which, for those who read a plan.
absl::StatusOr<Signature> Elementwise(const OpCall& call) {
  SignatureBuilder op(call);
  op.Elementwise(call.attrs.Type("dtype").value_or(call.Promoted()));
  return op.Random(call.attrs.Bool("random")).Build();
}

absl::StatusOr<Signature> AddN(const OpCall& call) {
  SignatureBuilder op(call);
  const Dims dims = op.Input(0);
  for (int i = 1; i < call.input_count(); ++i) op.Expect(i, dims);
  op.LinearInAll(call.input_count() == 1 ? kEveryKind : kLinearKinds);
  return op.Output(dims, call.Promoted()).Build();
}

// Without y, each result pairs elements from the two halves of x's last dim.
absl::StatusOr<Signature> Swiglu(const OpCall& call) {
  SignatureBuilder op(call);
  if (call.Has(1)) return op.Elementwise(call.Promoted()).Build();
  if (call.Rank(0) == 0 || !Divides(2, call.Size(0, -1))) {
    return call.BadShape(0, "a last dim of even size when y is absent");
  }
  const Dims x = op.Input(0);
  const Dim half = op.WholeDim(DivideSize(call.Size(0, -1), 2));
  return op.KeepWhole(x[-1]).Output(x.With(-1, half)).Build();
}

}  // namespace

void AddBinaryRules(RuleRegistry& registry) {
  const auto binary = [](const char* op, const SignatureFunction& signature,
                         const AttrSpecs& attrs = {}) {
    return Rule{
        .op = op, .inputs = "x, y", .attrs = attrs, .signature = signature};
  };
  const AttrSpecs axis = {Int("axis", -1)};
  for (const char* op : {"add", "subtract"}) {
    registry.Add(
        binary(op, Binary<Linear::kJointly>),
        {.attrs = axis, .shape_only = "x, y", .lead = Lead::kGradients});
  }
  registry.Add(binary("multiply", Binary<Linear::kInEither>),
               {.attrs = axis, .lead = Lead::kGradients});
  registry.Add(binary("divide", Binary<Linear::kInDividend>),
               {.inputs = "x, y, out, out_grad",
                .attrs = axis,
                .lead = Lead::kGradients});
  for (const char* op : {"atan2", "elementwise_binary", "fmax", "fmin",
                         "heaviside", "maximum", "minimum", "remainder"}) {
    registry.Add(binary(op, Binary<Linear::kNo>), {.lead = Lead::kGradients});
  }
  registry.Add(binary("elementwise_pow", Binary<Linear::kNo>, axis),
               {.lead = Lead::kGradients});
  for (const char* op : {"bitwise_and", "bitwise_or", "bitwise_xor",
                         "floor_divide", "trunc_divide"}) {
    registry.Add(binary(op, Binary<Linear::kNo>));
  }
  for (const char* op : {"equal", "greater_equal", "greater_than", "less_equal",
                         "less_than", "not_equal"}) {
    registry.Add(binary(op, Compare, axis));
  }
  for (const char* op : {"logical_and", "logical_or", "logical_xor"}) {
    registry.Add(binary(op, Compare));
  }
  registry.Add({.op = "add_n", .inputs = "inputs[]", .signature = AddN},
               {.shape_only = "inputs", .lead = Lead::kGradients});
  registry.Add({.op = "swiglu", .inputs = "x, y?", .signature = Swiglu},
               {.outputs = "x_grad, y_grad", .lead = Lead::kGradients});
  registry.Add({.op = "where", .inputs = "condition, x, y", .signature = Where},
               {.outputs = "x_grad, y_grad",
                .shape_only = "x, y",
                .lead = Lead::kGradients});
  registry.Add({.op = "masked_fill",
                .inputs = "x, mask, value?",
                .attrs = {Scalar("value", 0)},
                .signature = MaskedFill},
               {.inputs = "x, mask, out_grad",
                .outputs = "x_grad",
                .shape_only = "x",
                .lead = Lead::kGradients},
               {.outputs = "x_grad, value_grad",
                .shape_only = "x, value",
                .lead = Lead::kGradients});
  const AttrSpec name = Str("name", "");
  registry.Add(
      {.op = "elementwise",
       .inputs = "inputs[]",
       .attrs = {name, Type("dtype", "undefined"), Bool("random", false)},
       .signature = Elementwise},
      {.attrs = {{name}}, .lead = Lead::kGradients});
  registry.AddAlias("elementwise_add", "add", {}, axis);
  registry.AddAlias("elementwise_div", "divide", {}, axis);
  registry.AddAlias("elementwise_mul", "multiply", {}, axis);
}

}  // namespace shardplan
