#include "core/inference/strategy.h"

namespace shardplan {

Placer::Placer(const Signature& signature, const Strategy& strategy)
    : signature_(signature), strategy_(strategy) {
  for (size_t id = 0; id < strategy.cuts.size(); ++id) {
    for (const int mesh_dim : strategy.cuts[id]) {
      cutting_.insert(mesh_dim);
      cut_factor_[mesh_dim] = &signature.factors[id];
    }
  }
}

inline MeshDimSet Placer::PlaceCuts(const Operand& operand,
                                    DistAttr& dist_attr) const {
  MeshDimSet own;
  for (const Dim dim : operand.dims) {
    const Cuts cuts = CutsOf(signature_, strategy_.cuts, dim);
    dist_attr.cuts.push_back(cuts);
    own |= cuts.ToSet();
  }
  return cutting_ - own;
}

void Placer::PlaceInput(const Operand& input, DistAttr& dist_attr) const {
  for (const int mesh_dim : PlaceCuts(input, dist_attr)) {
    dist_attr.partials.Add(
        mesh_dim, signature_.PendingInInput(input, *cut_factor_[mesh_dim]));
  }
  for (const auto& [mesh_dim, group, kind] : strategy_.kept) {
    if (input.linear_groups.contains(group)) {
      dist_attr.partials.Add(mesh_dim, kind);
    }
  }
}

void Placer::PlaceOutput(const Operand& output, DistAttr& dist_attr) const {
  for (const int mesh_dim : PlaceCuts(output, dist_attr)) {
    dist_attr.partials.Add(
        mesh_dim, signature_.PendingInOutput(output, *cut_factor_[mesh_dim]));
  }
  for (const auto& kept : strategy_.kept) {
    dist_attr.partials.Add(kept.mesh_dim, kept.kind);
  }
}

void Placer::AddObligations(Answer& answer) const {
  ObligationSet owed;
  if (signature_.random) owed.insert(ObligationKind::kDistinctSeeds);
  for (const int mesh_dim : cutting_) owed |= cut_factor_[mesh_dim]->owes;
  if (!RoutedAlong(signature_, strategy_.cuts).empty()) {
    owed.insert(ObligationKind::kRouteTokens);
  }
  for (const ObligationKind kind : owed) {
    answer.obligations.push_back(
        {kind, kind == ObligationKind::kDistinctSeeds
                   ? cutting_
                   : OwedAlong(signature_, strategy_.cuts, kind)});
  }
}

// Every plain inference ends here, so it is kept free of calls.
[[gnu::flatten]] Answer Place(const Signature& signature,
                              const Strategy& strategy,
                              absl::Span<const TensorSpec> given) {
  const Placer placer(signature, strategy);
  Answer answer;
  for (size_t i = 0; i < given.size(); ++i) {
    const Operand& operand = signature.inputs[i];
    TensorSpec& input = answer.inputs.emplace_back();
    input.absent = !operand.present;
    if (input.absent) continue;
    input.shape = given[i].shape;
    input.dtype = operand.dtype;
    placer.PlaceInput(operand, input.dist_attr);
  }
  for (const Operand& operand : signature.outputs) {
    TensorSpec& output = answer.outputs.emplace_back();
    output.absent = !operand.present;
    if (output.absent) continue;
    for (const Dim dim : operand.dims) {
      output.shape.push_back(signature.SizeOf(dim));
    }
    output.dtype = operand.dtype;
    placer.PlaceOutput(operand, output.dist_attr);
  }
  placer.AddObligations(answer);
  return answer;
}

}  // namespace shardplan
