#include "core/search/autograd.h"

#include "absl/algorithm/container.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/node_strategies.h"

namespace shardplan {
namespace {

bool IsEven(const ProcessMesh& mesh, ShapeView shape,
            const DistAttr& dist_attr) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] % mesh.Pieces(dist_attr.cuts[dim]) != 0) return false;
  }
  return true;
}

}  // namespace

absl::Status CheckForAutograd(const ProcessMesh& mesh, const Program& program) {
  for (const TypedOp& op : program.ops) {
    if (op.rule->allowed.empty()) continue;
    return Invalid(op.rule->allowed.contains(ObligationKind::kRouteTokens)
                       ? "expert_parallel"
                       : "context_parallel",
                   ": got true, but under autograd_compatible no kernel "
                   "communicates");
  }
  const auto check = [&](absl::string_view field, int tensor,
                         const DistAttr& pin) {
    if (IsEven(mesh, program.TypeOf(tensor).shape, pin)) {
      return absl::OkStatus();
    }
    return Invalid(field, ": got an uneven cut of ",
                   Quote(program.tensors[tensor].name),
                   ", but autograd_compatible needs even cuts");
  };
  for (int tensor = 0; tensor < std::ssize(program.tensors); ++tensor) {
    if (const Pin* const pin = program.PinOf(tensor)) {
      RETURN_IF_ERROR(check(pin->field, tensor, pin->dist_attr));
    }
  }
  for (int i = 0; i < std::ssize(program.outputs); ++i) {
    const Output& output = program.outputs[i];
    if (!output.pin) continue;
    RETURN_IF_ERROR(
        check(Indexed("graph.outputs", i), output.tensor, *output.pin));
  }
  return absl::OkStatus();
}

bool AutogradStores(const ProcessMesh& mesh, ShapeView shape,
                    const DistAttr& dist_attr) {
  return IsEven(mesh, shape, dist_attr) &&
         absl::c_all_of(dist_attr.cuts,
                        [](Cuts cuts) { return cuts.size() <= 1; });
}

bool AutogradRuns(const ProcessMesh& mesh, const Answer& forward) {
  const auto is_plain = [&](const TensorSpec& tensor) {
    const ReduceSet linear = {Reduce::kSum, Reduce::kAvg};
    return tensor.absent || (IsEven(mesh, tensor.shape, tensor.dist_attr) &&
                             (KindsOf(tensor.dist_attr) - linear).empty());
  };
  return absl::c_all_of(forward.inputs, is_plain) &&
         absl::c_all_of(forward.outputs, is_plain) &&
         absl::c_none_of(forward.obligations, [](const Obligation& owed) {
           return owed.kind == ObligationKind::kKernelCommunicates ||
                  owed.kind == ObligationKind::kGlobalCount;
         });
}

bool AutogradDerives(const TypedOp& gradient, const Answer& forward,
                     const Answer& backward) {
  for (size_t i = 0; i < backward.inputs.size(); ++i) {
    if (backward.inputs[i].absent) continue;
    const auto [kind, slot] = gradient.input_ties[i];
    const DistAttr& read = backward.inputs[i].dist_attr;
    const DistAttr& had =
        (kind == Tie::Kind::kInput ? forward.inputs : forward.outputs)[slot]
            .dist_attr;
    // Autograd saves the very values that the kernel read or made.
    const bool is_saved = kind != Tie::Kind::kOutputGradient &&
                          !gradient.signature.inputs[i].shape_only;
    if (is_saved ? read != had : read.cuts != had.cuts) return false;
  }
  return true;
}

}  // namespace shardplan
