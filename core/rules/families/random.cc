// Ops that draw a random number per element.
#include "core/rules/families/families.h"

namespace shardplan {
namespace {

absl::StatusOr<Signature> Sample(const OpCall& call) {
  return SignatureBuilder(call).Elementwise().Random().Build();
}

bool Drops(const OpCall& call) {
  return !call.attrs.Bool("is_test") && call.attrs.Float("p") != 0;
}

absl::StatusOr<Signature> Dropout(const OpCall& call) {
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  return op.Output(x).Output(x, DType::kUInt8).Random(Drops(call)).Build();
}

absl::StatusOr<Signature> DropoutAdd(const OpCall& call) {
  SignatureBuilder op(call);
  const Dims x = op.Input(0);
  op.Expect(1, x).Output(x, call.Promoted(0, 2));
  op.Output(op.WholeDim(2), DType::kInt64).Separate();
  return op.Random(Drops(call)).Build();
}

AttrSpecs DropoutAttrs(const char* mode, const AttrSpecs& seeding) {
  AttrSpecs attrs = {Float("p", 0.5).Or("dropout_prob"), Bool("is_test", false),
                     Str("mode", mode)
                         .Or("dropout_implementation")
                         .OneOf({"upscale_in_train", "downgrade_in_infer",
                                 "downscale_in_infer", ""})};
  attrs.insert(attrs.end(), seeding.begin(), seeding.end());
  return attrs;
}

}  // namespace

void AddRandomRules(RuleRegistry& registry) {
  const AttrSpec seed = Int("seed", 0);
  const AttrSpec fix_seed = Bool("fix_seed", false);
  registry.Add({.op = "bernoulli", .signature = Sample});
  registry.Add({.op = "poisson", .signature = Sample}, {.inputs = "out_grad"});
  registry.Add({.op = "dropout",
                .inputs = "x, seed_tensor?",
                .outputs = "out, mask",
                .attrs = DropoutAttrs("downgrade_in_infer", {seed, fix_seed}),
                .signature = Dropout},
               {.inputs = "mask, out_grad",
                .outputs = "x_grad",
                .attrs = DropoutAttrs("downgrade_in_infer", {})});
  registry.Add({.op = "fused_dropout_add",
                .inputs = "x, y, seed_tensor?",
                .outputs = "out, seed_offset",
                .attrs = DropoutAttrs("upscale_in_train", {seed, fix_seed}),
                .signature = DropoutAdd},
               {.inputs = "seed_offset, out_grad",
                .outputs = "x_grad, y_grad",
                .attrs = DropoutAttrs("upscale_in_train", {fix_seed})});
}

}  // namespace shardplan
