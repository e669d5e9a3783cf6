#include "core/plan/summarize.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/folding.h"
#include "core/plan/likeness.h"
#include "core/plan/sections.h"

namespace shardplan {
namespace {

// Sums the traffic by collective, and the time by kind.
void SumCosts(const Assembly& assembly, Summary& summary) {
  const Program& program = assembly.program;
  const Plan& plan = assembly.plan;
  std::map<std::tuple<std::optional<StepKind>, absl::string_view, int>, Cost>
      sums;
  for (const Read& read : assembly.timeline.reads()) {
    const Reshard& reshard =
        read.node == kNone ? plan.outputs[read.slot].reshard
                           : plan.StrategyOf(read.node).reshards[read.slot];
    const TensorKind kind = program.tensors[read.tensor].kind;
    (kind == TensorKind::kWeight     ? summary.time.weights
     : kind == TensorKind::kGradient ? summary.time.gradients
                                     : summary.time.activations) +=
        reshard.cost;
    for (const ReshardStep& step : reshard.steps) {
      sums[{step.kind, "", step.mesh_dims.ToSet().bits()}] += step.cost;
    }
  }
  for (int node = 0; node < std::ssize(plan.nodes); ++node) {
    const PricedAnswer& strategy = plan.StrategyOf(node);
    Cost& pass = node < program.forward_nodes ? summary.time.forward
                                              : summary.time.backward;
    pass.compute_seconds += strategy.cost.compute_seconds;
    for (size_t i = 0; i < strategy.obligation_costs.size(); ++i) {
      const int mesh_dims = strategy.answer.obligations[i].mesh_dims.bits();
      pass += strategy.obligation_costs[i];
      sums[{std::nullopt, plan.nodes[node].node.op, mesh_dims}] +=
          strategy.obligation_costs[i];
    }
  }
  for (const auto& [key, cost] : sums) {
    const auto& [kind, op, mesh_dims] = key;
    if (cost.collectives == 0) continue;
    summary.traffic.push_back(
        {kind, std::string(op), MeshDimSet::FromBits(mesh_dims), cost});
  }
  absl::c_stable_sort(summary.traffic, [](const auto& a, const auto& b) {
    return a.cost.seconds() > b.cost.seconds();
  });
}

Summary::Memory MemoryAtPeak(const Assembly& assembly) {
  const std::vector<double>& bytes = assembly.ledger.bytes;
  const auto peak =
      static_cast<int>(absl::c_max_element(bytes) - bytes.begin());
  double weights = 0, gradients = 0, state = 0, activations = 0, copies = 0;
  for (const Buffer& buffer : assembly.ledger.buffers) {
    if (peak < buffer.first_moment || buffer.last_moment < peak) continue;
    const Tensor& tensor = assembly.program.tensors[buffer.tensor];
    if (tensor.kind == TensorKind::kGradient) {
      gradients += buffer.bytes;
    } else if (!buffer.is_copy && tensor.kind == TensorKind::kActivation) {
      activations += buffer.bytes;
    } else if (buffer.is_copy || tensor.producer != kNone) {
      copies += buffer.bytes;
    } else {
      const double own = assembly.placements.bytes(
          tensor.type)[assembly.labeling.produced[buffer.tensor]];
      weights += own;
      state += buffer.bytes - own;
    }
  }
  // The peak fits an integer, and rounding must not take a part past it.
  const auto count = [&](double part) {
    return static_cast<int64_t>(std::min(part, bytes[peak]));
  };
  return {count(weights),     count(gradients), count(state),
          count(activations), count(copies),    assembly.timeline.NodeAt(peak)};
}

std::vector<Summary::InputGroup> GroupInputs(const Assembly& assembly,
                                             const Likeness& likeness) {
  std::vector<Named> names;
  names.reserve(assembly.plan.inputs.size());
  for (int input = 0; input < assembly.program.input_count; ++input) {
    names.push_back({assembly.plan.inputs[input].name, likeness.inputs[input]});
  }
  std::vector<Summary::InputGroup> groups;
  for (Folded& folded : FoldNames(names)) {
    const int input = folded.first;
    Summary::InputGroup& group = groups.emplace_back(
        Summary::InputGroup{std::move(folded.pattern), folded.count, input});
    const Ids labels = LabelsRead(assembly, input);
    if (labels == Ids{assembly.labeling.produced[input]}) continue;
    for (const int label : labels) {
      group.read_as.push_back(assembly.program.TypeOf(input));
      group.read_as.back().dist_attr =
          assembly.placements.all(assembly.program.tensors[input].type)[label];
    }
  }
  return groups;
}

}  // namespace

Summary Summarize(const Assembly& assembly) {
  const Likeness likeness = FindLikeness(assembly);
  Summary summary = {.memory = MemoryAtPeak(assembly),
                     .input_groups = GroupInputs(assembly, likeness),
                     .section_groups = GroupSections(assembly, likeness)};
  SumCosts(assembly, summary);
  return summary;
}

}  // namespace shardplan
