#include "core/plan/summarize.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/folding.h"
#include "core/plan/find_uses.h"
#include "core/plan/likeness.h"
#include "core/plan/memory_curve.h"
#include "core/plan/sections.h"

namespace shardplan {
namespace {

const Reshard& ReshardOf(const Plan& plan, const Read& read) {
  return read.node == kNone ? plan.outputs[read.slot].reshard
                            : plan.StrategyOf(read.node).reshards[read.slot];
}

// Sums the traffic by collective, and the time by kind.
void SumCosts(const Assembly& assembly, Summary& summary) {
  const Program& program = assembly.program;
  const Plan& plan = assembly.plan;
  std::map<std::tuple<std::optional<StepKind>, absl::string_view, int>, Cost>
      sums;
  for (const Read& read : assembly.timeline.reads()) {
    const Reshard& reshard = ReshardOf(plan, read);
    const TensorKind kind = program.tensors[read.tensor].kind;
    (kind == TensorKind::kWeight     ? summary.time.weights
     : kind == TensorKind::kGradient ? summary.time.gradients
                                     : summary.time.activations) +=
        plan.InStep(reshard);
    for (const ReshardStep& step : reshard.steps) {
      sums[{step.kind, "", step.mesh_dims.ToSet().bits()}] +=
          Repeated(step.cost, reshard.once ? 1 : plan.microbatches);
    }
  }
  for (int node = 0; node < std::ssize(plan.nodes); ++node) {
    const PricedAnswer& strategy = plan.StrategyOf(node);
    const Role role = plan.nodes[node].role;
    (role == Role::kForward  ? summary.time.forward
     : role == Role::kReplay ? summary.time.recomputation
                             : summary.time.backward) +=
        plan.placed[plan.nodes[node].placed].kernel_cost;
    for (size_t i = 0; i < strategy.obligation_costs.size(); ++i) {
      const int mesh_dims = strategy.answer.obligations[i].mesh_dims.bits();
      sums[{std::nullopt, plan.nodes[node].node.op, mesh_dims}] +=
          Repeated(strategy.obligation_costs[i], plan.microbatches);
    }
  }
  for (const Plan::Output& output : plan.outputs) {
    summary.time.sends += output.sends_cost;
    summary.time.optimizer.compute_seconds += output.optimizer_seconds;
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

std::vector<Summary::Replays> SumReplays(const Assembly& assembly) {
  std::map<std::string, Summary::Replays> by_op;
  for (int index = 0; index < std::ssize(assembly.plan.nodes); ++index) {
    const Plan::Node& node = assembly.plan.nodes[index];
    if (node.role != Role::kReplay ||
        assembly.program.OpOf(index).signature.is_view)
      continue;
    Summary::Replays& sum = by_op[node.node.op];
    sum.op = node.node.op;
    ++sum.count;
    sum.cost += assembly.plan.placed[node.placed].kernel_cost;
  }
  std::vector<Summary::Replays> sums;
  sums.reserve(by_op.size());
  for (auto& [op, sum] : by_op) sums.push_back(std::move(sum));
  return sums;
}

// By input. kNone for one that has no accumulator.
std::vector<int> ZeroLevels(const Assembly& assembly) {
  const Program& program = assembly.program;
  // A parameter may be gathered only after it is cast or transposed.
  std::vector<int> gathered(program.tensors.size());
  const std::vector<Read>& reads = assembly.timeline.reads();
  for (auto read = reads.rbegin(); read != reads.rend(); ++read) {
    if (read->node == kNone ||
        program.tensors[read->tensor].kind != TensorKind::kWeight) {
      continue;
    }
    int& level = gathered[read->tensor];
    const Reshard& reshard = ReshardOf(assembly.plan, *read);
    if (reshard.cost.collectives > 0)
      level = std::max(level, reshard.once ? 1 : 3);
    for (const int result : program.nodes[read->node].outputs) {
      if (result != kNone) level = std::max(level, gathered[result]);
    }
  }
  std::vector<int> levels(program.input_count, kNone);
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Output& output = program.outputs[i];
    if (output.gradient_of == kNone ||
        !program.tensors[output.tensor].persistent)
      continue;
    const int sum = program.tensors[output.tensor].producer;
    const bool reduced_at_once =
        assembly.plan.StrategyOf(sum).reshards[0].cost.collectives > 0 &&
        assembly.plan.outputs[i].reshard.cost.collectives == 0;
    const int level = gathered[output.gradient_of];
    levels[output.gradient_of] = level == 1 && reduced_at_once ? 2 : level;
  }
  return levels;
}

std::vector<Summary::InputGroup> GroupInputs(const Assembly& assembly,
                                             const Likeness& likeness,
                                             const std::vector<int>& levels) {
  constexpr int kLevels = 5;  // With kNone.
  std::vector<Named> names;
  names.reserve(assembly.plan.inputs.size());
  for (int input = 0; input < assembly.program.input_count; ++input) {
    names.push_back({assembly.plan.inputs[input].name,
                     kLevels * likeness.inputs[input] + levels[input] + 1});
  }
  std::vector<Summary::InputGroup> groups;
  for (Folded& folded : FoldNames(names)) {
    const int input = folded.first;
    Summary::InputGroup& group = groups.emplace_back(
        Summary::InputGroup{std::move(folded.pattern), folded.count, input});
    if (levels[input] != kNone) group.zero_level = levels[input];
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
  const std::vector<int> levels = ZeroLevels(assembly);
  Summary summary = {.input_groups = GroupInputs(assembly, likeness, levels),
                     .section_groups = GroupSections(assembly, likeness),
                     .replays = SumReplays(assembly),
                     .mesh_dim_uses = FindUses(assembly, levels)};
  TraceMemory(assembly, summary);
  SumCosts(assembly, summary);
  return summary;
}

}  // namespace shardplan
