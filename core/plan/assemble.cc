#include "core/plan/assemble.h"

#include <limits>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/plan/ledger.h"
#include "core/plan/placements.h"
#include "core/plan/reshard_memo.h"
#include "core/plan/summarize.h"

namespace shardplan {
namespace {

constexpr int kWorkPerNode = 64;

class Assembler {
 public:
  Assembler(const PlanContext& context, const Decisions& decisions)
      : context_(context),
        program_(context.program),
        decisions_(decisions),
        placements_(context.program, context.mesh),
        reshards_(context) {}

  absl::StatusOr<Plan> Run(const Graph& graph) && {
    LabelAll();
    ledger_ = Tally(program_, context_.timeline, placements_, labeling_);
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
    plan_.nodes.reserve(program_.nodes.size());
    for (int node = 0; node < std::ssize(program_.nodes); ++node) {
      RETURN_IF_ERROR(AddNode(graph, node));
      context_.meter.Add(kWorkPerNode);
      RETURN_IF_ERROR(context_.meter.Check());
    }
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      RETURN_IF_ERROR(AddOutput(i));
    }
    plan_.summary = Summarize(
        {program_, context_.timeline, placements_, labeling_, ledger_, plan_});
    return std::move(plan_);
  }

 private:
  int LabelOf(int tensor, const DistAttr& dist_attr) {
    return placements_.Label(program_.tensors[tensor].type, dist_attr);
  }

  void LabelAll() {
    const std::vector<Read>& reads = context_.timeline.reads();
    labeling_ = {std::vector<int>(program_.tensors.size()),
                 std::vector<int>(reads.size()), decisions_.reuses};
    for (int i = 0; i < program_.input_count; ++i) {
      labeling_.produced[i] = LabelOf(i, decisions_.inputs[i]);
    }
    for (const Node& node : program_.nodes) {
      node_reads_.emplace_back(node.inputs.size(), kNone);
    }
    output_reads_.resize(program_.outputs.size());
    for (int i = 0; i < std::ssize(reads); ++i) {
      const auto [tensor, moment, node, slot] = reads[i];
      (node == kNone ? output_reads_[slot] : node_reads_[node][slot]) = i;
      if (node != kNone) continue;
      labeling_.read[i] = LabelOf(tensor, decisions_.outputs[slot]);
    }
    for (int index = 0; index < std::ssize(program_.nodes); ++index) {
      const Node& node = program_.nodes[index];
      const TypedOp& op = program_.OpOf(index);
      const Answer answer =
          Place(op.signature, decisions_.strategies[index], op.inputs);
      for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
        if (node_reads_[index][slot] == kNone) continue;
        labeling_.read[node_reads_[index][slot]] =
            LabelOf(node.inputs[slot], answer.inputs[slot].dist_attr);
      }
      for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
        if (node.outputs[slot] == kNone) continue;
        labeling_.produced[node.outputs[slot]] =
            LabelOf(node.outputs[slot], answer.outputs[slot].dist_attr);
      }
    }
  }

  absl::StatusOr<Reshard> ReshardFor(int read) {
    const Access access = ledger_.accesses[read];
    if (access != Access::kResharded) {
      return Reshard{.reused = access == Access::kReused};
    }
    const int tensor = context_.timeline.reads()[read].tensor;
    const int type = program_.tensors[tensor].type;
    const std::vector<DistAttr>& all = placements_.all(type);
    return reshards_.Find(type, all[labeling_.produced[tensor]],
                          all[labeling_.read[read]]);
  }

  // Returns an index into the plan's `placed`.
  absl::StatusOr<int> InternPlaced(int index) {
    const Node& node = program_.nodes[index];
    const Strategy& strategy = decisions_.strategies[index];
    std::vector<int> details = {node.op};
    for (const int read : node_reads_[index]) {
      if (read == kNone) continue;
      details.push_back(
          ledger_.accesses[read] == Access::kReused
              ? kNone
              : labeling_.produced[context_.timeline.reads()[read].tensor]);
    }
    for (const auto& [mesh_dim, group, kind] : strategy.kept) {
      details.insert(details.end(), {mesh_dim, group, static_cast<int>(kind)});
    }
    const auto [entry, is_new] = placed_ids_.try_emplace(
        std::pair(strategy.cuts, std::move(details)), plan_.placed.size());
    if (!is_new) return entry->second;

    std::vector<Reshard> reshards(node.inputs.size());
    for (size_t slot = 0; slot < reshards.size(); ++slot) {
      if (node_reads_[index][slot] == kNone) {
        reshards[slot].shape_only = node.inputs[slot] != kNone;
      } else {
        ASSIGN_OR_RETURN(reshards[slot], ReshardFor(node_reads_[index][slot]));
      }
    }
    const TypedOp& op = program_.OpOf(index);
    plan_.placed.push_back(
        {Price(op.signature, strategy, op.inputs, std::move(reshards),
               context_.mesh, context_.pricing.cluster),
         op.input_ties, op.output_ties});
    return entry->second;
  }

  std::string NameOf(int tensor) const {
    return tensor == kNone ? "" : program_.tensors[tensor].name;
  }

  absl::Status AddNode(const Graph& graph, int index) {
    const Node& node = program_.nodes[index];
    Plan::Node& planned = plan_.nodes.emplace_back(
        Plan::Node{.role = node.role, .backward_of = node.backward_of});
    Graph::Node& stated = planned.node;
    if (node.role == Role::kForward) {
      stated = graph.nodes[index];
    } else {
      stated.op = program_.OpOf(index).rule->op;
      stated.attrs = program_.OpOf(index).attrs;
      for (const int input : node.inputs) {
        stated.inputs.push_back(NameOf(input));
      }
      stated.outputs.resize(node.outputs.size());
    }
    for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
      std::string name = NameOf(node.outputs[slot]);
      if (name.empty()) continue;
      if (stated.outputs.size() <= slot) stated.outputs.resize(slot + 1);
      stated.outputs[slot] = std::move(name);
    }
    ASSIGN_OR_RETURN(planned.placed, InternPlaced(index));
    plan_.cost += plan_.StrategyOf(index).cost;
    return absl::OkStatus();
  }

  absl::Status AddOutput(int index) {
    const Output& held = program_.outputs[index];
    const int read = output_reads_[index];
    const Timeline& timeline = context_.timeline;
    Plan::Output output = {
        .name = NameOf(held.tensor),
        .tensor = program_.TypeOf(held.tensor),
        .gradient_of = NameOf(held.gradient_of),
        .after_node = timeline.NodeAt(timeline.reads()[read].moment)};
    output.tensor.dist_attr = decisions_.outputs[index];
    ASSIGN_OR_RETURN(output.reshard, ReshardFor(read));
    plan_.cost += output.reshard.cost;
    plan_.outputs.push_back(std::move(output));
    return absl::OkStatus();
  }

  const PlanContext& context_;
  const Program& program_;
  const Decisions& decisions_;
  Placements placements_;
  Labeling labeling_;
  Ledger ledger_;
  std::vector<Ids> node_reads_;  // By node and slot. kNone where none is.
  std::vector<int> output_reads_;
  ReshardMemo reshards_;
  absl::flat_hash_map<std::pair<FactorCuts, std::vector<int>>, int> placed_ids_;
  Plan plan_;
};

}  // namespace

absl::StatusOr<Plan> Assemble(const PlanContext& context, const Graph& graph,
                              const Decisions& decisions) {
  return Assembler(context, decisions).Run(graph);
}

}  // namespace shardplan
