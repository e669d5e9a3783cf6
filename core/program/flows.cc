#include "core/program/flows.h"

#include <optional>

#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

DType MasterDType(const Graph::Input& input, const Training& training) {
  const DType stated = input.tensor.dtype;
  return IsFloating(stated) ? training.master_dtype.value_or(stated) : stated;
}

// A weight's gradient is summed over processes and microbatches, which loses
// much in a narrow dtype. So it is made as wide as the master weights.
void SetGradientDType(const Training& training, DType own, DType master,
                      Flow& flow) {
  flow.gradient_dtype =
      flow.is_weight && IsFloating(own) && IsFloating(master)
          ? training.reduce_dtype.value_or(Promote(own, master))
          : own;
}

absl::Status CheckInput(const Graph::Input& input, int index) {
  const bool inexact = IsInexact(input.tensor.dtype);
  if (input.needs_gradient && (input.parameter || !inexact)) {
    return Invalid(
        Indexed("graph.inputs", index), ".needs_gradient: got true for ",
        Quote(input.name),
        ", but it is for floating-point inputs that are no parameters");
  }
  if (inexact || !input.parameter || input.frozen) return absl::OkStatus();
  return Invalid(Indexed("graph.inputs", index), ".tensor.dtype: got ",
                 DTypeName(input.tensor.dtype), " for ", Quote(input.name),
                 ", but only a frozen parameter may be of an exact type");
}

}  // namespace

absl::StatusOr<std::vector<Flow>> FindFlows(const Graph& graph,
                                            const Training& training,
                                            const Program& program) {
  std::vector<Flow> flows(program.tensors.size());
  for (int i = 0; i < program.input_count; ++i) {
    const Graph::Input& input = graph.inputs[i];
    RETURN_IF_ERROR(CheckInput(input, i));
    flows[i] = {
        .trained = input.needs_gradient || (input.parameter && !input.frozen),
        .is_weight = input.parameter || input.gradient_dtype};
    SetGradientDType(
        training, program.TypeOf(i).dtype,
        input.gradient_dtype.value_or(MasterDType(input, training)), flows[i]);
  }
  for (int node = 0; node < program.forward_nodes; ++node) {
    const Ids& inputs = program.nodes[node].inputs;
    std::optional<DType> widest;  // Of the gradients that it passes on.
    bool of_weights = true;
    for (int slot = 0; slot < std::ssize(inputs); ++slot) {
      if (inputs[slot] == kNone) continue;
      Flow& flow = flows[inputs[slot]];
      if (flow.origin == kNone) flow.origin = node;
      of_weights &= flow.is_weight ||
                    program.OpOf(node).signature.inputs[slot].shape_only;
      if (!PassesGradient(program, flows, node, slot)) continue;
      widest =
          Promote(widest.value_or(flow.gradient_dtype), flow.gradient_dtype);
    }
    for (const int output : program.nodes[node].outputs) {
      if (output == kNone) continue;
      const DType own = program.TypeOf(output).dtype;
      flows[output] = {
          .trained = widest && IsInexact(own),
          .is_weight = program.tensors[output].kind == TensorKind::kWeight ||
                       (widest && of_weights),
          .origin = node};
      SetGradientDType(training, own, widest.value_or(own), flows[output]);
    }
  }
  return flows;
}

bool PassesGradient(const Program& program, const std::vector<Flow>& flows,
                    int node, int slot) {
  const Ids& inputs = program.nodes[node].inputs;
  if (slot >= std::ssize(inputs) || inputs[slot] == kNone) return false;
  const Operand& operand = program.OpOf(node).signature.inputs[slot];
  return flows[inputs[slot]].trained && !operand.shape_only &&
         !operand.detached;
}

double StateBytesPerElement(const Graph::Input& parameter,
                            const Training& training, DType read) {
  // Adam has two float32 moments. Unless the request says how the weights are
  // kept, it is taken to have float32 master weights too.
  const bool keeps_master = !training.master_dtype && !training.compute_dtype;
  const DType master = MasterDType(parameter, training);
  return training.optimizer_bytes_per_element.value_or(keeps_master ? 12 : 8) +
         (master == read ? 0 : ByteSize(master));
}

}  // namespace shardplan
