// Normalisations. The dims that a statistic spans stay whole.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

constexpr DType kStatistic = DType::kFloat32;

// Normalises the dims from `axis` on. The weights cover them, flat or not.
absl::StatusOr<Signature> NormaliseFrom(const OpCall& call, int axis) {
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim weights = op.WholeDim(ElementCount(call.ShapeOf(0).subspan(axis)));
  for (const int i : {1, 2})
    op.Expect(i, call.Rank(i) > 1 ? x.From(axis) : weights);
  op.KeepWhole(x.From(axis)).Output(x);
  op.Output(x.Before(axis), kStatistic).Output(x.Before(axis), kStatistic);
  return op.Build();
}

absl::StatusOr<Signature> LayerNorm(const OpCall& call) {
  ASSIGN_OR_RETURN(const int axis, call.Axis("begin_norm_axis", call.Rank(0)));
  return NormaliseFrom(call, axis);
}

absl::StatusOr<Signature> FastLayerNorm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  return NormaliseFrom(call, call.Rank(0) - 1);
}

absl::StatusOr<TensorSpecs> BiasLikeScale(const OpCall& call) {
  return TensorSpecs{Like(call.inputs[1])};
}

absl::StatusOr<Signature> RmsNorm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 1));
  const ShapeView stated = call.attrs.Has("normalized_shape")
                               ? call.attrs.Ints("normalized_shape")
                               : ShapeView();
  const int64_t axis = call.Rank(0) - std::max<int64_t>(stated.size(), 1);
  if (axis < 0 || !std::equal(stated.begin(), stated.end(),
                              call.ShapeOf(0).begin() + axis, SizesMatch)) {
    return call.BadInts("normalized_shape", "trailing sizes of x, ",
                        FormatSizes(call.ShapeOf(0)));
  }
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  op.KeepWhole(x.From(axis)).Expect(1, x.From(axis));
  // Paddle states the rows of fused_rms_norm_ext as one dim.
  const bool flat =
      axis > 1 && call.HasOutput(1) && call.outputs[1].shape.size() == 1;
  const Dims rows = flat ? op.Product(x.Before(axis)) : x.Before(axis);
  return op.Output(x).Output(rows, kStatistic).Build();
}

int ChannelAxis(const OpCall& call) {
  return call.attrs.Str("data_format").back() == 'C' ? call.Rank(0) - 1 : 1;
}

// With running statistics, every element stands alone.
absl::StatusOr<Signature> BatchNorm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 2));
  const bool running =
      call.attrs.Bool("use_global_stats") ||
      (call.attrs.Bool("is_test") && !call.attrs.Bool("trainable_statistics"));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim channels = x[ChannelAxis(call)];
  if (!running) op.KeepWhole(x.Without(ChannelAxis(call)));
  op.Output(x);
  for (int i = 1; i <= 4; ++i) {
    op.Expect(i, channels).Output(channels, kStatistic).Separate();
  }
  return op.OutputIf(false, {}).Build();  // Scratch, which has no placement.
}

absl::StatusOr<TensorSpecs> RunningStatistics(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 2));
  return TensorSpecs(2, {.shape = {call.Size(0, ChannelAxis(call))}});
}

absl::StatusOr<Signature> InstanceNorm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 2));
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  const Dim instances = op.Product(x.Before(2));
  op.KeepWhole(x.From(2)).Avoid(x[1]).Expect(1, x[1]).Expect(2, x[1]).Output(x);
  return op.Output(instances, kStatistic).Output(instances, kStatistic).Build();
}

absl::StatusOr<Signature> GroupNorm(const OpCall& call) {
  RETURN_IF_ERROR(call.CheckMinRank(0, 2));
  const int axis = ChannelAxis(call);
  const int64_t size = call.Size(0, axis);
  const int64_t count = call.attrs.Int("groups");
  // The default, -1, leaves the grouping unknown.
  if (count != kUnknownSize && (count < 1 || !Divides(count, size))) {
    return call.BadInt("groups", "a divisor of the ", size, " channels");
  }
  SignatureBuilder op(call);
  Dims x = op.NewDims(call.ShapeOf(0));
  op.KeepWhole(x.From(1));
  const Dim groups = op.NewDim(count);
  op.Avoid(groups).Even(groups).Owe(groups, ObligationKind::kLocalShape);
  if (count == kUnknownSize) {
    op.KeepWhole(groups);
  } else {
    x[axis] = op.Product({groups, op.WholeDim(DivideSize(size, count))});
  }
  op.Expect(0, x).Expect(1, x[axis]).Expect(2, x[axis]).Output(x);
  op.Output({x[0], groups}, kStatistic).Output({x[0], groups}, kStatistic);
  return op.Build();
}

}  // namespace

void AddNormRules(RuleRegistry& registry) {
  const AttrSpec epsilon = Float("epsilon", 1e-5);
  const AttrSpec format = Str("data_format", "NCHW")
                              .Or("data_layout")
                              .OneOf({"NC", "NCL", "NCHW", "NCDHW", "NLC",
                                      "NHWC", "NDHWC", "AnyLayout"});
  const char* const affine = "x, scale?, bias?";
  const char* const affine_gradients = "x_grad, scale_grad, bias_grad";
  registry.Add({"layer_norm",
                affine,
                "out, mean, variance",
                {epsilon, Int("begin_norm_axis", 1)},
                LayerNorm},
               {.inputs = "x, scale?, bias?, mean, variance, out_grad",
                .outputs = affine_gradients,
                .shape_only = "bias"});
  registry.Add(
      {"fast_ln",
       "x, scale, bias",
       "y, mean, invvar",
       {Float("epsilon")},
       FastLayerNorm},
      {.inputs = "x, scale, mean, invvar, y_grad", .recover = BiasLikeScale});
  registry.Add(
      {"rms_norm",
       "x, scale?",
       "y, invvar",
       {Ints("normalized_shape", {}), epsilon},
       RmsNorm},
      {.inputs = "x, scale?, invvar, y_grad", .outputs = "x_grad, scale_grad"});
  for (const char* op :
       {"fast_rms_norm", "fused_rms_norm", "fused_rms_norm_ext"}) {
    registry.Add({op,
                  "x, scale",
                  "y, invvar",
                  {epsilon},
                  RmsNorm,
                  /*alias_of=*/"rms_norm"},
                 {.inputs = "x, scale, invvar, y_grad"});
  }
  registry.Add(
      {"instance_norm",
       affine,
       "y, saved_mean, saved_variance",
       {epsilon},
       InstanceNorm},
      {.inputs = "x, scale?, bias?, saved_mean, saved_variance, y_grad",
       .outputs = affine_gradients,
       .shape_only = "bias"});
  registry.Add({"group_norm",
                affine,
                "y, mean, variance",
                {epsilon, Int("groups", -1), format},
                GroupNorm},
               {.inputs = "x, scale?, bias?, y, mean, variance, y_grad",
                .outputs = affine_gradients});

  const AttrSpec is_test = Bool("is_test", false);
  const AttrSpec momentum = Float("momentum", 0.9);
  const AttrSpec global = Bool("use_global_stats", false);
  const AttrSpec trainable = Bool("trainable_statistics", false);
  registry.Add(
      {.op = "batch_norm",
       .inputs = "x, mean, variance, scale?, bias?",
       .outputs = "out, mean_out, variance_out, saved_mean, saved_variance, "
                  "reserve_space?",
       .attrs = {is_test, momentum, epsilon, format, global, trainable},
       .signature = BatchNorm},
      {.inputs = "x, scale?, bias?, mean_out?, variance_out?, saved_mean, "
                 "saved_variance, reserve_space?, out_grad",
       .outputs = affine_gradients,
       .attrs = {{momentum, epsilon, format, is_test, global, trainable}},
       .shape_only = "bias",
       .recover = RunningStatistics});
}

}  // namespace shardplan
