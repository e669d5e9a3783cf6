#include "core/plan/find_uses.h"

#include <utility>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

using enum MeshDimUse::Cut;

// The tensor dim that the mesh dim cuts, or kNone.
int CutDim(const TensorSpec& tensor, int mesh_dim) {
  for (int dim = 0; dim < std::ssize(tensor.dist_attr.cuts); ++dim) {
    if (tensor.dist_attr.cuts[dim].ToSet().contains(mesh_dim)) return dim;
  }
  return kNone;
}

double Elements(ShapeView shape) {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(size);
  return count;
}

// A forward node, with the slots of its largest weight and activation.
struct Call {
  const Signature& signature;
  const Answer& answer;
  int weight = kNone;
  int activation = kNone;

  bool multiplies_weight() const {
    return weight != kNone && signature.inputs[weight].multiplied;
  }
};

Call CallOf(const Assembly& assembly, int index) {
  const Program& program = assembly.program;
  Call call = {program.OpOf(index).signature,
               assembly.plan.StrategyOf(index).answer};
  const Ids& inputs = program.nodes[index].inputs;
  for (int slot = 0; slot < std::ssize(inputs); ++slot) {
    if (inputs[slot] == kNone || call.signature.inputs[slot].shape_only)
      continue;
    const auto rank = [&](int at) {
      return std::pair(call.signature.inputs[at].multiplied,
                       Elements(call.answer.inputs[at].shape));
    };
    int& best = program.tensors[inputs[slot]].kind == TensorKind::kWeight
                    ? call.weight
                    : call.activation;
    if (best == kNone || rank(slot) > rank(best)) best = slot;
  }
  return call;
}

MeshDimUse::Cut CutOfAttention(const Call& call, int mesh_dim) {
  const int dim = CutDim(call.answer.inputs[0], mesh_dim);
  if (dim == kNone) return kNothing;
  const Dim cut = call.signature.inputs[0].dims[dim];
  return cut == call.signature.points[0]   ? kBatch
         : cut == call.signature.points[1] ? kQueries
                                           : kHeads;
}

// Experts are matrices that the kernel looks up, or a stack of them that is cut
// together with the rows that go in and come out.
bool CutsExperts(const Call& call, int mesh_dim) {
  const auto looks_up = [&](const Obligation& owed) {
    return owed.mesh_dims.contains(mesh_dim) &&
           (owed.kind == ObligationKind::kMaskLookup ||
            owed.kind == ObligationKind::kRouteTokens);
  };
  const Answer& answer = call.answer;
  return call.multiplies_weight() &&
         (absl::c_any_of(answer.obligations, looks_up) ||
          (answer.inputs[call.weight].rank() == 3 &&
           CutDim(answer.inputs[call.activation], mesh_dim) != kNone &&
           CutDim(answer.outputs[0], mesh_dim) != kNone));
}

MeshDimUse::Cut CutOf(const Call& call, int mesh_dim) {
  if (call.signature.arithmetic == Arithmetic::kAttention) {
    return CutOfAttention(call, mesh_dim);
  }
  const auto is_cut = [&](const TensorSpec& input) {
    return CutDim(input, mesh_dim) != kNone;
  };
  if (call.weight != kNone && is_cut(call.answer.inputs[call.weight])) {
    return CutsExperts(call, mesh_dim) ? kExperts : kFeatures;
  }
  const TensorSpec& activation = call.answer.inputs[call.activation];
  const int dim = CutDim(activation, mesh_dim);
  if (dim == kNone) {
    return absl::c_any_of(call.answer.inputs, is_cut) ? kFeatures : kNothing;
  }
  if (dim == 0) return kFirstDim;
  return dim + 1 < activation.rank() || call.weight != kNone ? kInnerDim
                                                             : kFeatures;
}

// Matmuls of two activations say little of what their dims mean, so they weigh
// no more than pointwise ops do.
double FlopsOf(const Call& call) {
  const Signature& signature = call.signature;
  if (call.multiplies_weight() ||
      signature.arithmetic == Arithmetic::kAttention) {
    return signature.flops_per_point *
           Elements(signature.ShapeOf(signature.points));
  }
  return Elements(call.answer.inputs[call.activation].shape);
}

int StorageOf(const Assembly& assembly, int parameter, int zero_level,
              int mesh_dim) {
  if (CutDim(assembly.plan.inputs[parameter].tensor, mesh_dim) == kNone) {
    return MeshDimUse::kWhole;
  }
  if (zero_level == kNone)
    zero_level = assembly.program.conventions.value_or(Conventions()).zero;
  return zero_level > 0 ? zero_level : int{MeshDimUse::kSharded};
}

}  // namespace

std::vector<MeshDimUse> FindUses(const Assembly& assembly,
                                 absl::Span<const int> zero_levels) {
  const Program& program = assembly.program;
  std::vector<MeshDimUse> uses(assembly.mesh.rank());
  // By weight: the parameter that it is, or that it is made from.
  std::vector<int> origins(program.tensors.size(), kNone);
  for (int input = 0; input < program.input_count; ++input) {
    if (assembly.plan.inputs[input].parameter) origins[input] = input;
  }
  for (int index = 0; index < program.forward_nodes; ++index) {
    const Node& node = program.nodes[index];
    const Call call = CallOf(assembly, index);
    const int parameter =
        call.weight == kNone ? kNone : origins[node.inputs[call.weight]];
    if (call.activation == kNone) {
      for (const int result : node.outputs) {
        if (result != kNone) origins[result] = parameter;
      }
      continue;
    }
    if (call.signature.is_view) continue;
    const double flops = FlopsOf(call);
    for (int mesh_dim = 0; mesh_dim < std::ssize(uses); ++mesh_dim) {
      MeshDimUse& use = uses[mesh_dim];
      const MeshDimUse::Cut cut = CutOf(call, mesh_dim);
      use.flops[cut] += flops;
      if (call.weight == kNone) continue;
      if (!call.multiplies_weight()) use.norm_elements[cut] += flops;
      if (parameter == kNone || cut == kFeatures || cut == kExperts) continue;
      use.parameter_elements[StorageOf(assembly, parameter,
                                       zero_levels[parameter], mesh_dim)] +=
          Elements(call.answer.inputs[call.weight].shape);
    }
  }
  return uses;
}

}  // namespace shardplan
