// Parameter updates and loss scaling.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

absl::Status CheckOneElement(const OpCall& call, absl::Span<const int> inputs) {
  for (const int input : inputs) {
    if (!SizesMatch(ElementCount(call.ShapeOf(input)), 1)) {
      return call.BadShape(input, "one element");
    }
  }
  return absl::OkStatus();
}

// Adds an output that replaces `input`, element by element with the parameter.
void UpdateAlong(const OpCall& call, SignatureBuilder& op, const Dims& param,
                 int input) {
  op.Expect(input, param).OutputIf(call.Has(input), param, call.DTypeOf(input));
}

// Adds an output that replaces `input`, a counter that every process keeps.
void UpdateCounter(const OpCall& call, SignatureBuilder& op, int input) {
  op.Output(op.WholeDims(call.ShapeOf(input)), call.DTypeOf(input)).Separate();
}

absl::StatusOr<Signature> Adam(const OpCall& call) {
  RETURN_IF_ERROR(CheckOneElement(call, {2, 6, 7, 9}));
  SignatureBuilder op(call);
  const Dims param = op.Input(0);
  op.Expect(1, param).Output(param);
  for (const int moment : {3, 4, 5}) UpdateAlong(call, op, param, moment);
  for (const int power : {6, 7}) UpdateCounter(call, op, power);
  UpdateAlong(call, op, param, 8);
  return op.Build();
}

absl::StatusOr<Signature> Sgd(const OpCall& call) {
  RETURN_IF_ERROR(CheckOneElement(call, {1}));
  SignatureBuilder op(call);
  const Dims param = op.Input(0);
  op.Expect(2, param).Output(param);
  UpdateAlong(call, op, param, 3);
  return op.Build();
}

// Adds an output for each of the first `count` inputs, which are unrelated. A
// mesh dim serves one factor, so they share one per axis, whatever their sizes:
// that way all can stay cut alike.
Dims UpdateEach(const OpCall& call, SignatureBuilder& op, int count) {
  Dims axes;
  for (int i = 0; i < count; ++i) {
    Dims dims;
    for (const int64_t size : call.ShapeOf(i)) {
      if (dims.size() == axes.size()) axes.push_back(op.NewDim(kUnknownSize));
      dims.push_back(op.Resized(axes[dims.size()], size));
    }
    op.Expect(i, dims).Output(dims, call.DTypeOf(i)).Separate();
  }
  return axes;
}

absl::StatusOr<Signature> CheckFinite(const OpCall& call) {
  const int scale = call.input_count() - 1;
  RETURN_IF_ERROR(CheckOneElement(call, {scale}));
  SignatureBuilder op(call);
  op.Reduced(UpdateEach(call, op, scale), Reduce::kAny);
  return op.Output(op.NewDim(1), DType::kBool).Build();
}

absl::StatusOr<Signature> UpdateLossScaling(const OpCall& call) {
  const int found = call.input_count() - 4;
  RETURN_IF_ERROR(
      CheckOneElement(call, {found, found + 1, found + 2, found + 3}));
  SignatureBuilder op(call);
  UpdateEach(call, op, found);
  for (const int i : {1, 2, 3}) UpdateCounter(call, op, found + i);
  return op.Build();
}

// Shards packed end to end are no block of the packed tensors.
absl::StatusOr<Signature> Coalesce(const OpCall& call) {
  SignatureBuilder op(call);
  const std::optional<DType> dtype = call.attrs.Type("dtype");
  // The padding depends on the device.
  int64_t total = call.attrs.Bool("use_align") ? kUnknownSize : 0;
  for (int i = 0; i < call.input_count(); ++i) {
    op.Output(op.WholeDims(call.ShapeOf(i)), dtype);
    total = AddSizes(total, ElementCount(call.ShapeOf(i)));
  }
  return op.Output(op.WholeDim(total), dtype).Build();
}

}  // namespace

void AddOptimizerRules(RuleRegistry& registry) {
  const AttrSpec multi_precision = Bool("multi_precision", false);
  Rule adam = {
      .op = "adam_",
      .inputs =
          "param, grad, learning_rate, moment1, moment2, moment2_max?, "
          "beta1_pow, beta2_pow, master_param?, skip_update?",
      .outputs =
          "param_out, moment1_out, moment2_out, moment2_max_out?, "
          "beta1_pow_out, beta2_pow_out, master_param_out?",
      .attrs = {Float("beta1", 0.9), Float("beta2", 0.999),
                Float("epsilon", 1e-8), Bool("lazy_mode", false),
                Int("min_row_size_to_use_multithread", 1000), multi_precision,
                Bool("use_global_beta_pow", false), Bool("amsgrad", false)},
      .signature = Adam};
  registry.Add(adam);
  adam.op = "adamw_";
  adam.attrs.insert(
      adam.attrs.begin() + 3,
      {Float("lr_ratio", 1), Float("coeff", 0.01), Bool("with_decay", false)});
  registry.Add(adam);
  registry.Add({.op = "sgd_",
                .inputs = "param, learning_rate, grad, master_param?",
                .outputs = "param_out, master_param_out?",
                .attrs = {multi_precision},
                .signature = Sgd});
  registry.Add({.op = "check_finite_and_unscale_",
                .inputs = "x[], scale",
                .outputs = "out[], found_infinite",
                .signature = CheckFinite});
  registry.Add({.op = "update_loss_scaling_",
                .inputs =
                    "x[], found_infinite, prev_loss_scaling, in_good_steps, "
                    "in_bad_steps",
                .outputs = "out[], loss_scaling, out_good_steps, out_bad_steps",
                .attrs = {Int("incr_every_n_steps"),
                          Int("decr_every_n_nan_or_inf"), Float("incr_ratio"),
                          Float("decr_ratio"), Bool("stop_update", false)},
                .signature = UpdateLossScaling});
  registry.Add(
      {.op = "coalesce_tensor_",
       .inputs = "input[]",
       .outputs = "output[], fused_output",
       .attrs = {Type("dtype"), Bool("copy_data", false),
                 Bool("set_constant", false), Bool("persist_output", false),
                 Float("constant", 0), Bool("use_align", true),
                 Int("align_size", -1), Int("size_of_dtype", -1),
                 Ints("concated_shapes", {}), Ints("concated_ranks", {})},
       .signature = Coalesce});
}

}  // namespace shardplan
