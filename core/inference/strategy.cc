#include "core/inference/strategy.h"

#include <array>

namespace shardplan {
namespace {

// The factor that each mesh dim cuts.
struct Owners {
  MeshDimSet cutting;
  std::array<const Factor*, kMaxMeshRank.value> factor;
};

Owners FindOwners(const Signature& signature, const FactorCuts& cuts) {
  Owners owners;
  for (size_t id = 0; id < cuts.size(); ++id) {
    for (const int mesh_dim : cuts[id]) {
      owners.cutting.insert(mesh_dim);
      owners.factor[mesh_dim] = &signature.factors[id];
    }
  }
  return owners;
}

// Each dim takes its factors' cuts. Returns the mesh dims that this uses.
MeshDimSet PlaceCuts(const Signature& signature, const FactorCuts& cuts,
                     const Operand& operand, DistAttr& dist_attr) {
  MeshDimSet used;
  for (const Dim dim : operand.dims) {
    Cuts joined;
    for (const FactorId id : signature.FactorsOf(dim)) joined.Append(cuts[id]);
    dist_attr.cuts.push_back(joined);
    used |= joined.ToSet();
  }
  return used;
}

void AddObligations(const Signature& signature, const Owners& owners,
                    Answer& answer) {
  DutySet duties;
  if (signature.random) duties.insert(Duty::kDistinctSeeds);
  for (const int mesh_dim : owners.cutting) {
    duties |= owners.factor[mesh_dim]->owes;
  }
  for (const Duty duty : duties) {
    MeshDimSet causes;
    for (const int mesh_dim : owners.cutting) {
      if (duty == Duty::kDistinctSeeds ||
          owners.factor[mesh_dim]->owes.contains(duty)) {
        causes.insert(mesh_dim);
      }
    }
    answer.obligations.push_back({duty, causes});
  }
}

}  // namespace

Answer Place(const Signature& signature, const Strategy& strategy,
             absl::Span<const TensorSpec> given) {
  const Owners owners = FindOwners(signature, strategy.cuts);
  Answer answer;
  for (size_t i = 0; i < given.size(); ++i) {
    const Operand& operand = signature.inputs[i];
    TensorSpec& input = answer.inputs.emplace_back();
    input.absent = !operand.present;
    if (input.absent) continue;
    input.shape = given[i].shape;
    input.dtype = operand.dtype;
    const MeshDimSet own =
        PlaceCuts(signature, strategy.cuts, operand, input.dist_attr);
    for (const int mesh_dim : owners.cutting - own) {
      input.dist_attr.partials.Add(
          mesh_dim,
          signature.PendingInInput(operand, *owners.factor[mesh_dim]));
    }
    for (const auto& [mesh_dim, group, kind] : strategy.kept) {
      if (operand.linear_groups.contains(group)) {
        input.dist_attr.partials.Add(mesh_dim, kind);
      }
    }
  }
  for (const Operand& operand : signature.outputs) {
    TensorSpec& output = answer.outputs.emplace_back();
    output.absent = !operand.present;
    if (output.absent) continue;
    output.shape = signature.ShapeOf(operand.dims);
    output.dtype = operand.dtype;
    const MeshDimSet own =
        PlaceCuts(signature, strategy.cuts, operand, output.dist_attr);
    for (const int mesh_dim : owners.cutting - own) {
      output.dist_attr.partials.Add(
          mesh_dim,
          signature.PendingInOutput(operand, *owners.factor[mesh_dim]));
    }
    for (const auto& kept : strategy.kept) {
      output.dist_attr.partials.Add(kept.mesh_dim, kept.kind);
    }
  }
  AddObligations(signature, owners, answer);
  return answer;
}

}  // namespace shardplan
