#include "tests/core/support/text.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/program/timeline.h"

namespace shardplan {
namespace {

std::string Call(const std::vector<std::string>& outputs, absl::string_view op,
                 const std::vector<std::string>& inputs) {
  return absl::StrCat(absl::StrJoin(outputs, ", "), " = ", op, "(",
                      absl::StrJoin(inputs, ", "), ")");
}

std::string FormatRole(Role role, int backward_of) {
  constexpr absl::string_view kNames[] = {
      "seed",   "zeros",       "gradient",      "sum",
      "replay", "accumulator", "given gradient"};
  if (role == Role::kForward) return "";
  return absl::StrCat(
      "  # ", kNames[static_cast<int>(role) - static_cast<int>(Role::kSeed)],
      " of node ", backward_of);
}

std::string Typed(const Program& program, int tensor) {
  if (tensor == kNone || program.tensors[tensor].name.empty()) return "_";
  const TensorSpec& type = program.TypeOf(tensor);
  return absl::StrCat(program.tensors[tensor].name, ": ", DTypeName(type.dtype),
                      "[", absl::StrJoin(type.shape, ","), "]");
}

// Nothing if the tensor is read where it lies.
std::string FormatReshard(absl::string_view name, const Reshard& reshard,
                          const PlacementText& text) {
  if (reshard.reused) return absl::StrCat("       ", name, ": reuses a copy\n");
  std::string lines;
  for (const ReshardStep& step : reshard.steps) {
    absl::StrAppend(&lines, "       ", name, ": ", StepKindName(step.kind), " ",
                    text.Format(step.mesh_dims), " -> ",
                    text.Format(step.result), "\n");
  }
  return lines;
}

std::vector<std::string> WithPlacements(std::vector<std::string> names,
                                        const TensorSpecs& specs,
                                        const PlacementText& text) {
  for (size_t i = 0; i < names.size(); ++i) {
    names[i] += names[i].empty() ? "_" : text.Format(specs[i].dist_attr);
  }
  return names;
}

}  // namespace

std::string FormatProgram(const Program& program) {
  const Timeline timeline(program);
  std::string lines;
  for (int input = 0; input < program.input_count; ++input) {
    const bool is_weight = program.tensors[input].kind == TensorKind::kWeight;
    absl::StrAppend(&lines, is_weight ? "parameter " : "input ",
                    Typed(program, input), "\n");
  }
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    std::vector<std::string> inputs, outputs;
    for (const int input : node.inputs) {
      inputs.push_back(input == kNone ? "_" : program.tensors[input].name);
    }
    for (const int output : node.outputs)
      outputs.push_back(Typed(program, output));
    absl::StrAppendFormat(&lines, "%3d @%-3d %s%s\n", index,
                          timeline.MomentOf(index),
                          Call(outputs, program.OpOf(index).rule->op, inputs),
                          FormatRole(node.role, node.backward_of));
  }
  for (const Read& read : timeline.reads()) {
    if (read.node != kNone) continue;
    absl::StrAppendFormat(&lines, "output @%d %s\n", read.moment,
                          program.tensors[read.tensor].name);
  }
  return lines;
}

std::string FormatPlan(const Plan& plan, const PlacementText& text) {
  std::string lines;
  for (const Graph::Input& input : plan.inputs) {
    absl::StrAppend(&lines, input.parameter ? "parameter " : "input ",
                    input.name, text.Format(input.tensor.dist_attr), "\n");
  }
  std::vector<std::string> endings(plan.nodes.size() + 1);
  for (const Plan::Output& output : plan.outputs) {
    absl::StrAppend(&endings[output.after_node + 1],
                    FormatReshard(output.name, output.reshard, text),
                    "     output ", output.name,
                    text.Format(output.tensor.dist_attr), "\n");
  }
  lines += endings[0];
  for (int index = 0; index < std::ssize(plan.nodes); ++index) {
    const Graph::Node& node = plan.nodes[index].node;
    const PricedAnswer& strategy = plan.StrategyOf(index);
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      lines += FormatReshard(node.inputs[slot], strategy.reshards[slot], text);
    }
    absl::StrAppendFormat(
        &lines, "%3d  %s\n%s", index,
        Call(WithPlacements(node.outputs, strategy.answer.outputs, text),
             node.op,
             WithPlacements(node.inputs, strategy.answer.inputs, text)),
        endings[index + 1]);
  }
  const Summary::Memory& memory = plan.summary.memory;
  absl::StrAppendFormat(
      &lines,
      "time: %.4g s in kernels, %.4g s in %d collectives\n"
      "peak: %d bytes at node %d\n  %d weights, %d gradients, %d optimizer "
      "state, %d activations, %d copies, %d buffers\n",
      plan.cost.compute_seconds, plan.cost.communication_seconds,
      plan.cost.collectives, plan.peak_memory_bytes, memory.node,
      memory.weights_bytes, memory.gradients_bytes,
      memory.optimizer_state_bytes, memory.activations_bytes,
      memory.copies_bytes, memory.buffers_bytes);
  return lines;
}

}  // namespace shardplan
