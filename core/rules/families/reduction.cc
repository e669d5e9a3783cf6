// Ops that combine the elements along some axes.
#include <cmath>

#include "core/rules/families/families.h"

namespace shardplan {
namespace {

AxisSet AllAxes(const OpCall& call) { return AxisSet::Below(call.Rank(0)); }

absl::StatusOr<AxisSet> ListedAxes(const OpCall& call) {
  const auto axes = call.attrs.Ints("axis");
  if (axes.empty() || call.attrs.Flag("reduce_all")) return AllAxes(call);
  return call.Axes("axis", axes, call.Rank(0));
}

absl::StatusOr<AxisSet> OneAxisUnless(const OpCall& call,
                                      absl::string_view every_axis) {
  if (call.attrs.Bool(every_axis)) return AllAxes(call);
  return call.Axes("axis", {call.attrs.Int("axis")}, call.Rank(0));
}

// Declares the input and the output, and returns the dims that go.
Dims Collapse(SignatureBuilder& op, AxisSet axes, bool keep_dims,
              std::optional<DType> dtype = {}) {
  const Dims x = op.Input(0);
  Dims out;
  Dims removed;
  for (int axis = 0; axis < x.size(); ++axis) {
    (axes.contains(axis) ? removed : out).push_back(x[axis]);
    if (axes.contains(axis) && keep_dims) out.push_back(op.NewDim(1));
  }
  op.Output(out, dtype);
  return removed;
}

std::optional<DType> ResultType(const OpCall& call, Reduce kind) {
  if (kind == Reduce::kAny || kind == Reduce::kAll) return DType::kBool;
  if (call.attrs.Has("dtype") && call.attrs.Type("dtype")) {
    return call.attrs.Type("dtype");
  }
  const bool widens = kind == Reduce::kSum && !IsInexact(call.DTypeOf(0));
  return widens ? DType::kInt64 : call.DTypeOf(0);
}

// Reducing a cut axis leaves a partial of the op's kind, and such a partial
// passes through. With kNone, shards' results do not combine.
absl::StatusOr<Signature> ReduceAxes(const OpCall& call, AxisSet axes,
                                     Reduce kind) {
  SignatureBuilder op(call);
  const bool keep = call.attrs.Flag("keepdim") || call.attrs.Flag("keep_dim");
  op.Reduced(Collapse(op, axes, keep, ResultType(call, kind)), kind);
  if (kLinearKinds.contains(kind)) {
    // The mean of integers is rounded.
    if (kind == Reduce::kSum || IsInexact(call.DTypeOf(0))) op.LinearIn({0});
  } else if (kind != Reduce::kNone) {
    op.LinearIn({0}, {kind});
  }
  return op.Build();
}

template <Reduce kKind>
absl::StatusOr<Signature> Reduction(const OpCall& call) {
  ASSIGN_OR_RETURN(const AxisSet axes, ListedAxes(call));
  return ReduceAxes(call, axes, kKind);
}

absl::StatusOr<Signature> ReduceBase(const OpCall& call) {
  constexpr Reduce kKinds[] = {Reduce::kSum,  Reduce::kMax, Reduce::kMin,
                               Reduce::kProd, Reduce::kAvg, Reduce::kAny,
                               Reduce::kAll};
  const int64_t type = call.attrs.Int("reduce_type");
  if (type < 0 || type >= std::ssize(kKinds)) {
    return call.BadInt("reduce_type", "0 to ", std::size(kKinds) - 1);
  }
  ASSIGN_OR_RETURN(const AxisSet axes, ListedAxes(call));
  return ReduceAxes(call, axes, kKinds[type]);
}

// It is not linear: a NaN in one addend of a partial must hide the others too.
absl::StatusOr<Signature> NanSum(const OpCall& call) {
  ASSIGN_OR_RETURN(const AxisSet axes, ListedAxes(call));
  SignatureBuilder op(call);
  op.Reduced(Collapse(op, axes, call.attrs.Bool("keepdim"),
                      ResultType(call, Reduce::kSum)));
  return op.Build();
}

absl::StatusOr<Signature> MeanAll(const OpCall& call) {
  return ReduceAxes(call, AllAxes(call), Reduce::kAvg);
}

absl::StatusOr<Signature> Numel(const OpCall& call) {
  SignatureBuilder op(call);
  return op.Reduced(op.Input(0)).ShapeOnly(0).Output({}, DType::kInt64).Build();
}

absl::StatusOr<Signature> SquaredNorm(const OpCall& call) {
  SignatureBuilder op(call);
  return op.Reduced(op.Input(0)).Output(op.NewDim(1)).Build();
}

// The shards' norms combine only where no root is taken.
absl::StatusOr<Signature> PNorm(const OpCall& call) {
  ASSIGN_OR_RETURN(const AxisSet axes, OneAxisUnless(call, "asvector"));
  SignatureBuilder op(call);
  const Dims removed = Collapse(op, axes, call.attrs.Bool("keepdim"));
  const double order = call.attrs.Float("porder");
  Reduce kind = order == 0 || order == 1 ? Reduce::kSum : Reduce::kNone;
  if (std::isinf(order)) kind = order > 0 ? Reduce::kMax : Reduce::kMin;
  return op.Reduced(removed, kind).Build();
}

// A shard would find its own extreme, at a local index.
absl::StatusOr<Signature> ArgExtreme(const OpCall& call) {
  ASSIGN_OR_RETURN(const AxisSet axes, OneAxisUnless(call, "flatten"));
  SignatureBuilder op(call);
  op.KeepWhole(Collapse(op, axes, call.attrs.Bool("keepdims"),
                        call.attrs.Type("dtype")));
  return op.Build();
}

}  // namespace

void AddReductionRules(RuleRegistry& registry) {
  const AttrSpecs usual = {Ints("axis", {}), Bool("keepdim", false)};
  const AttrSpecs with_all = {usual[0], usual[1], Bool("reduce_all", false)};
  const GradientSpec plain = {.lead = Lead::kGradients};
  const GradientSpec of_shape = {
      .attrs = with_all, .shape_only = "x", .lead = Lead::kGradients};
  const GradientSpec of_result = {.inputs = "x, out, out_grad",
                                  .attrs = with_all,
                                  .lead = Lead::kGradients};
  const GradientSpec with_result = {.inputs = "x, out, out_grad",
                                    .lead = Lead::kGradients};
  const AttrSpec out_dtype = Type("dtype", "undefined").Or("out_dtype");
  const auto rule = [](const char* op, const AttrSpecs& attrs,
                       const SignatureFunction& signature) {
    return Rule{.op = op, .attrs = attrs, .signature = signature};
  };

  registry.Add(rule("all", usual, Reduction<Reduce::kAll>));
  registry.Add(rule("any", usual, Reduction<Reduce::kAny>));
  const GradientSpec of_x = {.attrs = with_all, .lead = Lead::kGradients};
  // Equal extremes share the gradient, and a shard cannot count them all.
  GradientSpec of_ties = of_result;
  of_ties.forward_signature = Reduction<Reduce::kNone>;
  registry.Add(rule("amax", usual, Reduction<Reduce::kMax>), of_x, of_ties);
  registry.Add(rule("amin", usual, Reduction<Reduce::kMin>), of_x, of_ties);
  registry.Add(rule("max", usual, Reduction<Reduce::kMax>), of_result);
  registry.Add(rule("min", usual, Reduction<Reduce::kMin>), of_result);
  registry.Add(rule("mean", usual, Reduction<Reduce::kAvg>), of_shape);
  registry.Add(rule("mean_all", {}, MeanAll),
               {.shape_only = "x", .lead = Lead::kGradients});
  const AttrSpecs typed = {usual[0], Type("dtype", "undefined"), usual[1]};
  registry.Add(rule("sum", typed, Reduction<Reduce::kSum>), of_shape);
  registry.Add(rule("nansum", typed, NanSum), of_x);
  registry.Add(rule("prod", {Ints("axis"), Bool("keepdim"), Bool("reduce_all")},
                    Reduction<Reduce::kProd>),
               plain, with_result);
  registry.Add(
      rule("reduce_base",
           {Ints("axis"), Bool("keepdim").Or("keep_dim"), Int("reduce_type")},
           ReduceBase),
      plain);
  registry.Add(rule("logsumexp", with_all, Reduction<Reduce::kNone>),
               of_result);
  registry.Add(rule("frobenius_norm",
                    {Ints("axis").Or("dim"), Bool("keep_dim").Or("keepdim"),
                     Bool("reduce_all"), out_dtype},
                    Reduction<Reduce::kNone>),
               plain, with_result);
  registry.Add(
      rule("p_norm",
           {Float("porder", 2), Int("axis", -1), Float("epsilon", 1e-12),
            Bool("keepdim", false), Bool("asvector", false)},
           PNorm),
      with_result);
  registry.Add(rule("squared_l2_norm", {}, SquaredNorm), plain);
  registry.Add({.op = "numel", .outputs = "size", .signature = Numel});
  for (const char* op : {"argmax", "argmin"}) {
    registry.Add(rule(op,
                      {Int("axis"), Bool("keepdims", false),
                       Bool("flatten", false), Type("dtype", "int64")},
                      ArgExtreme));
  }
  const AttrSpecs legacy = {Ints("axis", {0}).Or("dim"),
                            Bool("keepdim", false).Or("keep_dim"), with_all[2],
                            out_dtype};
  registry.AddAlias("reduce_max", "max", {}, legacy);
  registry.AddAlias("reduce_sum", "sum", {}, legacy);
}

}  // namespace shardplan
