// Ops on each element of one tensor.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

// Keeps every cut. A partial must be resolved first.
absl::StatusOr<Signature> Pointwise(const OpCall& call) {
  return SignatureBuilder(call).Elementwise().Build();
}

absl::StatusOr<Signature> Predicate(const OpCall& call) {
  return SignatureBuilder(call).Elementwise(DType::kBool).Build();
}

absl::StatusOr<Signature> Cast(const OpCall& call) {
  return SignatureBuilder(call).Elementwise(call.attrs.Type("dtype")).Build();
}

absl::StatusOr<Signature> ShapedLike(const OpCall& call) {
  const bool typed = call.attrs.Has("dtype");
  return SignatureBuilder(call)
      .Elementwise(typed ? call.attrs.Type("dtype") : std::nullopt)
      .ShapeOnly(0)
      .Build();
}

// A bias would be added once per addend, and integers would each be rounded.
absl::StatusOr<Signature> Scale(const OpCall& call) {
  SignatureBuilder op(call);
  const bool exact = IsInexact(call.DTypeOf(0)) ||
                     ToInteger(call.attrs.Float("scale")).has_value();
  if (exact && call.attrs.Float("bias") == 0) op.LinearIn({0});
  return op.Elementwise().Build();
}

// What an op's gradient takes.
constexpr char kX[] = "x, out_grad";
constexpr char kOut[] = "out, out_grad";
constexpr char kBoth[] = "x, out, out_grad";
constexpr char kNeither[] = "out_grad";

}  // namespace

void AddUnaryRules(RuleRegistry& registry) {
  const auto add = [&](const char* op, const char* gradient_inputs,
                       const AttrSpecs& attrs = {}) {
    registry.Add({.op = op, .attrs = attrs, .signature = Pointwise},
                 {.inputs = gradient_inputs, .lead = Lead::kGradients});
  };
  for (const char* op : {"abs",      "acos",        "acosh",
                         "asin",     "asinh",       "atan",
                         "atanh",    "cos",         "cosh",
                         "digamma",  "erf",         "hardswish",
                         "lgamma",   "log",         "log10",
                         "log1p",    "log2",        "logsigmoid",
                         "relu6",    "sin",         "sinh",
                         "softsign", "square",      "swish",
                         "tan",      "tanh_shrink", "elementwise_unary"}) {
    add(op, kX);
  }
  for (const char* op : {"erfinv", "exp", "expm1", "reciprocal", "relu",
                         "rsqrt", "sigmoid", "sqrt", "tanh"}) {
    add(op, kOut);
  }
  add("ceil", kNeither);
  add("celu", kX, {Float("alpha", 1)});
  add("elu", kBoth, {Float("alpha", 1)});
  add("floor", kNeither);
  add("gelu", kX, {Bool("approximate", false)});
  add("hardshrink", kX, {Float("threshold", 0.5)});
  add("hardsigmoid", kX, {Float("slope", 0.2), Float("offset", 0.5)});
  add("hardtanh", kX, {Float("t_min", 0), Float("t_max", 24)});
  add("leaky_relu", kX, {Float("negative_slope", 0.02).Or("alpha")});
  add("logit", kX, {Float("eps", 1e-6)});
  add("mish", kX, {Float("lambda").Or("threshold")});
  add("selu", kOut,
      {Float("scale", 1.0507009873554805), Float("alpha", 1.6732632423543772)});
  add("silu", kBoth);
  add("softplus", kX, {Float("beta", 1), Float("threshold", 20)});
  add("softshrink", kX, {Float("threshold", 0.5).Or("lambda")});
  add("stanh", kX, {Float("scale_a", 0.67), Float("scale_b", 1.7159)});
  add("thresholded_relu", kX, {Float("threshold", 1), Float("value", 0)});

  // Paddle declares these gradients' attributes or operands differently.
  const auto add_with = [&](const char* op, const AttrSpecs& attrs,
                            const char* inputs, const AttrSpecs& grad_attrs) {
    registry.Add(
        {.op = op, .attrs = attrs, .signature = Pointwise},
        {.inputs = inputs, .attrs = grad_attrs, .lead = Lead::kGradients});
  };
  add_with("clip", {Scalar("min"), Scalar("max")}, kX,
           {Scalar("min", 0), Scalar("max", 0)});
  add_with("pow", {Scalar("y", 1).Or("factor")}, kX,
           {Scalar("y", -1).Or("factor")});
  add_with("round", {Int("decimals", 0)}, kNeither, {});
  registry.Add({.op = "trunc", .inputs = "input", .signature = Pointwise},
               {.inputs = kNeither});

  const GradientSpec of_shape = {.shape_only = "x", .lead = Lead::kGradients};
  const auto add_linear = [&](const char* op, const AttrSpecs& attrs,
                              const SignatureFunction& signature) {
    registry.Add({.op = op, .attrs = attrs, .signature = signature}, of_shape,
                 {.inputs = kNeither});
  };
  registry.Add({.op = "sign", .signature = Pointwise},
               {.inputs = kX, .lead = Lead::kGradients}, {.inputs = kNeither});
  registry.Add({.op = "cast",
                .attrs = {Type("dtype").Or("out_dtype")},
                .signature = Cast},
               {.attrs = {{Type("dtype", "undefined").Or("out_dtype")}},
                .shape_only = "x",
                .lead = Lead::kGradients});
  add_linear("assign", {}, Pointwise);
  add_linear("conj", {}, Pointwise);
  add_linear("div_scale", {Float("scale", 1)}, Pointwise);
  add_linear("fill", {Scalar("value", 0)}, ShapedLike);
  add_linear(
      "scale",
      {Scalar("scale", 1), Scalar("bias", 0), Bool("bias_after_scale", true)},
      Scale);
  add_linear("share_data", {}, Pointwise);

  registry.Add({.op = "bitwise_not", .signature = Pointwise});
  registry.Add({.op = "logical_not", .signature = Predicate});
  registry.Add({.op = "empty_like",
                .attrs = {Type("dtype", "undefined"), Str("place", "")},
                .signature = ShapedLike});
  registry.Add(
      {.op = "full_like",
       .attrs = {Scalar("value"), Type("dtype", "undefined"), Str("place", "")},
       .signature = ShapedLike});
}

}  // namespace shardplan
