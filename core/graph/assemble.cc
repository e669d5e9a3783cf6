#include "core/graph/assemble.h"

#include <limits>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/graph/ledger.h"
#include "core/graph/placements.h"
#include "core/graph/reshard_memo.h"

namespace shardplan {
namespace {

constexpr int kWorkPerNode = 64;

class Assembler {
 public:
  Assembler(const PlanningJob& job, const Decisions& decisions)
      : job_(job),
        program_(job.program),
        decisions_(decisions),
        placements_(job.program, job.mesh),
        reshards_(job) {}

  absl::StatusOr<Plan> Run(const Graph& graph) && {
    Lay();
    ledger_ = Tally(program_, job_.timeline, placements_, layout_);
    const double peak = *absl::c_max_element(ledger_.bytes);
    if (peak >= static_cast<double>(std::numeric_limits<int64_t>::max())) {
      return Invalid("graph: got tensors that take ", peak,
                     " bytes on one process, but a plan counts at most 2^63");
    }
    plan_.peak_memory_bytes = static_cast<int64_t>(peak);

    plan_.inputs = graph.inputs;
    for (int i = 0; i < program_.input_count; ++i) {
      plan_.inputs[i].tensor.dist_attr = decisions_.inputs[i];
      plan_.inputs[i].pinned = true;
    }
    plan_.nodes.reserve(program_.steps.size());
    for (int step = 0; step < std::ssize(program_.steps); ++step) {
      RETURN_IF_ERROR(AddNode(graph, step));
      job_.meter.Add(kWorkPerNode);
      RETURN_IF_ERROR(job_.meter.Check());
    }
    for (int i = 0; i < std::ssize(program_.results); ++i) {
      RETURN_IF_ERROR(AddOutput(i));
    }
    return std::move(plan_);
  }

 private:
  int LabelOf(int tensor, const DistAttr& dist_attr) {
    return placements_.Label(program_.tensors[tensor].type, dist_attr);
  }

  void Lay() {
    const std::vector<Read>& reads = job_.timeline.reads();
    layout_ = {std::vector<int>(program_.tensors.size()),
               std::vector<int>(reads.size()), decisions_.holdings};
    for (int i = 0; i < program_.input_count; ++i) {
      layout_.produced[i] = LabelOf(i, decisions_.inputs[i]);
    }
    for (const Step& step : program_.steps) {
      step_reads_.emplace_back(step.inputs.size(), kNone);
    }
    result_reads_.resize(program_.results.size());
    for (int i = 0; i < std::ssize(reads); ++i) {
      const auto [tensor, moment, step, slot] = reads[i];
      (step == kNone ? result_reads_[slot] : step_reads_[step][slot]) = i;
      if (step != kNone) continue;
      layout_.read[i] = LabelOf(tensor, decisions_.results[slot]);
    }
    for (int index = 0; index < std::ssize(program_.steps); ++index) {
      const Step& step = program_.steps[index];
      const Kernel& kernel = program_.KernelOf(index);
      const Answer answer =
          Place(kernel.signature, decisions_.strategies[index], kernel.inputs);
      for (size_t slot = 0; slot < step.inputs.size(); ++slot) {
        if (step_reads_[index][slot] == kNone) continue;
        layout_.read[step_reads_[index][slot]] =
            LabelOf(step.inputs[slot], answer.inputs[slot].dist_attr);
      }
      for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
        if (step.outputs[slot] == kNone) continue;
        layout_.produced[step.outputs[slot]] =
            LabelOf(step.outputs[slot], answer.outputs[slot].dist_attr);
      }
    }
  }

  absl::StatusOr<Reshard> ReshardFor(int read) {
    const Access access = ledger_.accesses[read];
    if (access != Access::kResharded) {
      return Reshard{.reused = access == Access::kReused};
    }
    const int tensor = job_.timeline.reads()[read].tensor;
    const int type = program_.tensors[tensor].type;
    const std::vector<DistAttr>& all = placements_.all(type);
    return reshards_.Find(type, all[layout_.produced[tensor]],
                          all[layout_.read[read]]);
  }

  // Returns an index into the plan's strategies.
  absl::StatusOr<int> InternStrategy(int index) {
    const Step& step = program_.steps[index];
    const Strategy& strategy = decisions_.strategies[index];
    std::vector<int> details = {step.kernel};
    for (const int read : step_reads_[index]) {
      if (read == kNone) continue;
      details.push_back(
          ledger_.accesses[read] == Access::kReused
              ? kNone
              : layout_.produced[job_.timeline.reads()[read].tensor]);
    }
    for (const auto& [mesh_dim, group, kind] : strategy.kept) {
      details.insert(details.end(), {mesh_dim, group, static_cast<int>(kind)});
    }
    const auto [entry, is_new] = strategies_.try_emplace(
        std::pair(strategy.cuts, std::move(details)), plan_.strategies.size());
    if (!is_new) return entry->second;

    std::vector<Reshard> reshards(step.inputs.size());
    for (size_t slot = 0; slot < reshards.size(); ++slot) {
      if (step_reads_[index][slot] == kNone) {
        reshards[slot].shape_only = step.inputs[slot] != kNone;
      } else {
        ASSIGN_OR_RETURN(reshards[slot], ReshardFor(step_reads_[index][slot]));
      }
    }
    const Kernel& kernel = program_.KernelOf(index);
    plan_.strategies.push_back(Price(kernel.signature, strategy, kernel.inputs,
                                     std::move(reshards), job_.mesh,
                                     job_.pricing.cluster));
    return entry->second;
  }

  std::string NameOf(int tensor) const {
    return tensor == kNone ? "" : program_.tensors[tensor].name;
  }

  absl::Status AddNode(const Graph& graph, int index) {
    const Step& step = program_.steps[index];
    Plan::Node& planned = plan_.nodes.emplace_back();
    Graph::Node& node = planned.node;
    if (step.backward_of == kNone) {
      node = graph.nodes[index];
    } else {
      planned.backward_of = step.backward_of;
      node.op = program_.KernelOf(index).rule->op;
      node.attrs = program_.KernelOf(index).attrs;
      for (const int input : step.inputs) node.inputs.push_back(NameOf(input));
      node.outputs.resize(step.outputs.size());
    }
    for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
      std::string name = NameOf(step.outputs[slot]);
      if (name.empty()) continue;
      if (node.outputs.size() <= slot) node.outputs.resize(slot + 1);
      node.outputs[slot] = std::move(name);
    }
    ASSIGN_OR_RETURN(planned.strategy, InternStrategy(index));
    plan_.cost += plan_.strategies[planned.strategy].cost;
    return absl::OkStatus();
  }

  absl::Status AddOutput(int index) {
    const Result& result = program_.results[index];
    Plan::Output output = {.name = NameOf(result.tensor),
                           .tensor = program_.TypeOf(result.tensor),
                           .gradient_of = NameOf(result.gradient_of)};
    output.tensor.dist_attr = decisions_.results[index];
    ASSIGN_OR_RETURN(output.reshard, ReshardFor(result_reads_[index]));
    plan_.cost += output.reshard.cost;
    plan_.outputs.push_back(std::move(output));
    return absl::OkStatus();
  }

  const PlanningJob& job_;
  const Program& program_;
  const Decisions& decisions_;
  Placements placements_;
  Layout layout_;
  Ledger ledger_;
  std::vector<Ids> step_reads_;  // By step and slot. kNone where none is.
  std::vector<int> result_reads_;
  ReshardMemo reshards_;
  absl::flat_hash_map<std::pair<FactorCuts, std::vector<int>>, int> strategies_;
  Plan plan_;
};

}  // namespace

absl::StatusOr<Plan> Assemble(const PlanningJob& job, const Graph& graph,
                              const Decisions& decisions) {
  return Assembler(job, decisions).Run(graph);
}

}  // namespace shardplan
