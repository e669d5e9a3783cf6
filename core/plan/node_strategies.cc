#include "core/plan/node_strategies.h"

#include <string>
#include <utility>

#include "core/base/errors.h"
#include "core/inference/legality.h"
#include "core/inference/propagate.h"

namespace shardplan {

GradientTie::GradientTie(const TypedOp& gradient, const ProcessMesh& mesh)
    : op_(gradient), mesh_(mesh), obedient_(gradient.signature) {
  for (Operand& input : obedient_.inputs) input.follows = false;
  for (Factor& factor : obedient_.factors) {
    if (factor.role == Factor::Role::kAvoided) {
      factor.role = Factor::Role::kPass;
    }
  }
}

Strategy GradientTie::Follow(const Answer& forward) const {
  TensorSpecs leaders = op_.inputs;
  for (size_t i = 0; i < leaders.size(); ++i) {
    if (leaders[i].absent) continue;
    const auto [kind, slot] = op_.input_ties[i];
    const TensorSpecs& counterparts =
        kind == Tie::Kind::kInput ? forward.inputs : forward.outputs;
    leaders[i].dist_attr.cuts = counterparts[slot].dist_attr.cuts;
  }
  return Propagate(obedient_, mesh_, Direction::kForward, leaders);
}

MeshDimSet GradientTie::SummableDims(const Strategy& strategy) const {
  if (obedient_.linear_kinds.empty() ||
      !KeepableKinds(obedient_, /*group=*/0).contains(Reduce::kSum)) {
    return {};
  }
  MeshDimSet unused = MeshDimSet::Below(mesh_.rank());
  for (const Cuts cuts : strategy.cuts) unused = unused - cuts.ToSet();
  return unused;
}

Strategy GradientTie::WithSumsKept(Strategy strategy, MeshDimSet mesh_dims) {
  for (const int mesh_dim : mesh_dims) {
    strategy.kept.push_back({mesh_dim, /*group=*/0, Reduce::kSum});
  }
  return strategy;
}

Strategy CutLike(const Signature& signature, const DistAttr& dist_attr) {
  Strategy strategy = {.cuts = FactorCuts(signature.factors.size())};
  const Dims& dims = signature.outputs[0].dims;
  for (int axis = 0; axis < dims.size(); ++axis) {
    for (const FactorId factor : signature.FactorsOf(dims[axis])) {
      strategy.cuts[factor] = dist_attr.cuts[axis];
    }
  }
  return strategy;
}

bool MeetsPins(const Program& program, int node, const Answer& answer) {
  const Ids& outputs = program.nodes[node].outputs;
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const Pin* const pin = program.PinOf(outputs[slot]);
    if (pin && !pin->Admits(answer.outputs[slot].dist_attr)) return false;
  }
  return true;
}

absl::Status UnmetPins(const PlanContext& context, int node) {
  constexpr int kMaxShown = 4;
  const Program& program = context.program;
  std::string wishes;
  int shown = 0;
  for (const int output : program.nodes[node].outputs) {
    const Pin* const pin = program.PinOf(output);
    if (pin == nullptr || shown == kMaxShown) continue;
    absl::StrAppend(&wishes, shown++ == 0 ? pin->field + ": got " : " and ",
                    context.pricing.text.Format(pin->dist_attr), " for ",
                    Quote(program.tensors[output].name));
  }
  return absl::FailedPreconditionError(absl::StrCat(
      wishes, ", but no strategy of ", Indexed("graph.nodes", node), ", ",
      program.Describe(program.OpOf(node).rule->op, program.nodes[node].inputs),
      ", produces that"));
}

ReduceSet KindsOf(const DistAttr& dist_attr) {
  ReduceSet kinds;
  for (const int mesh_dim : dist_attr.partials.mesh_dims()) {
    kinds.insert(dist_attr.partials[mesh_dim]);
  }
  return kinds;
}

ReduceSet PinnedKinds(const Program& program) {
  ReduceSet kinds;
  for (const Pin& pin : program.pins) kinds |= KindsOf(pin.dist_attr);
  for (const Output& result : program.outputs) {
    if (result.pin) kinds |= KindsOf(*result.pin);
  }
  return kinds;
}

}  // namespace shardplan
