#include "core/inference/input_reshards.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// Adds all that some strategy may ask of `input`.
void AddTargets(const Signature& signature, const Operand& input,
                const ProcessMesh& mesh, PathEnds& ends) {
  ends.mesh_dims = MeshDimSet::Below(mesh.rank());
  for (int axis = 0; axis < input.dims.size(); ++axis) {
    for (const FactorId id : signature.FactorsOf(input.dims[axis])) {
      if (signature.factors[id].role != Factor::Role::kWhole) {
        ends.cut_dims.insert(axis);
      }
    }
  }
  ReduceSet kinds;
  for (const int group : input.linear_groups) {
    kinds |= signature.linear_kinds[group];
  }
  for (size_t id = 0; input.addend && id < signature.factors.size(); ++id) {
    kinds.insert(signature.PendingInInput(input, signature.factors[id]));
  }
  for (const Reduce kind : kinds& kEveryKind) {
    if (!CanHold(input.dtype, kind)) continue;
    for (ReduceSet& wanted : ends.target_kinds) wanted.insert(kind);
  }
}

}  // namespace

InputReshards::InputReshards(const Signature& signature,
                             absl::Span<const TensorSpec> given,
                             const ProcessMesh& mesh, const Cluster& cluster,
                             WorkMeter& meter)
    : signature_(signature),
      mesh_(mesh),
      cluster_(cluster),
      meter_(meter),
      source_of_(given.size()) {
  absl::flat_hash_map<std::tuple<Shape, DType, DistAttr>, Source*> alike;
  for (size_t i = 0; i < given.size(); ++i) {
    const TensorSpec& tensor = given[i];
    if (!signature.inputs[i].present) continue;
    Source*& source = alike[{tensor.shape, tensor.dtype, tensor.dist_attr}];
    if (source == nullptr) source = &sources_.emplace_back();
    source->tensor = &tensor;
    AddTargets(signature, signature.inputs[i], mesh, source->ends);
    source_of_[i] = source;
  }
}

ReshardSearch& InputReshards::SearchFrom(Source& source) {
  if (!source.search) {
    source.search.emplace(mesh_, cluster_, *source.tensor, source.ends, meter_);
  }
  return *source.search;
}

absl::StatusOr<std::vector<Reshard>> InputReshards::For(
    const Strategy& strategy) {
  const Placer placer(signature_, strategy);
  std::vector<Reshard> reshards(source_of_.size());
  for (size_t i = 0; i < reshards.size(); ++i) {
    if (source_of_[i] == nullptr) continue;
    Source& source = *source_of_[i];
    DistAttr target;
    placer.PlaceInput(signature_.inputs[i], target);
    if (target == source.tensor->dist_attr) continue;
    auto known = source.known.find(target);
    if (known == source.known.end()) {
      ASSIGN_OR_RETURN(
          Reshard reshard,
          ReshardSearch::Plan(mesh_, cluster_, *source.tensor, target, meter_));
      known = source.known.emplace(target, std::move(reshard)).first;
    }
    reshards[i] = known->second;
  }
  return reshards;
}

absl::StatusOr<const Reshard*> InputReshards::To(size_t input,
                                                 const DistAttr& target,
                                                 double most_seconds) {
  Source& source = *source_of_[input];
  if (const auto known = source.known.find(target);
      known != source.known.end()) {
    return &known->second;
  }
  ASSIGN_OR_RETURN(std::optional<Reshard> reshard,
                   SearchFrom(source).To(target, most_seconds));
  if (!reshard) return nullptr;
  return &source.known.emplace(target, *std::move(reshard)).first->second;
}

double InputReshards::LeastSeconds(size_t input, const DistAttr& target) {
  return SearchFrom(*source_of_[input]).LeastSeconds(target);
}

double InputReshards::LeastSeconds(size_t input, MeshDimSet mesh_dims) const {
  const TensorSpec& tensor = *source_of_[input]->tensor;
  const double finest_bytes = static_cast<double>(ElementCount(tensor.shape)) *
                              ByteSize(tensor.dtype) /
                              static_cast<double>(mesh_.process_count());
  double seconds = 0;
  for (const int mesh_dim : mesh_dims) {
    // No collective over it is cheaper.
    const auto processes = static_cast<double>(mesh_.size(mesh_dim));
    const Cost cost = ProcessGroup::Plain(processes, cluster_.link(mesh_dim))
                          .StepCost(StepKind::kAllToAll, finest_bytes);
    seconds = std::max(seconds, cost.seconds());
  }
  return seconds;
}

}  // namespace shardplan
