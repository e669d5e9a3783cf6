#include "core/plan/assemble.h"

#include <limits>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/cost/efficiency.h"
#include "core/cost/kernel_cost.h"
#include "core/plan/ledger.h"
#include "core/plan/placements.h"
#include "core/plan/reshard_memo.h"
#include "core/plan/summarize.h"
#include "core/plan/timing.h"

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
        labeling_(Label(context, decisions, placements_)),
        launch_seconds_(context.pricing.cluster.sustained().launch_seconds),
        reshards_(context) {}

  absl::Status Run(const Graph& graph) {
    FindReads();
    plan_.microbatches = program_.schedule.microbatches;
    plan_.memory_budget_bytes = context_.budget;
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
      plan_.inputs[i].tensor.dtype = program_.TypeOf(i).dtype;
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
    TimeSheet sheet(context_.timeline,
                    RoundsOf(program_.HasFlatBuffers(), program_.schedule),
                    context_.pricing.cluster.overheads().contention);
    for (const Charge& charge : charges_) sheet.Add(charge);
    plan_.time = sheet.Total(program_.schedule);
    plan_.hidden_seconds = sheet.HiddenSeconds(program_.schedule);
    plan_.idle_seconds = sheet.WaitingSeconds(program_.schedule);
    return absl::OkStatus();
  }

  // These three come after Run.
  Assembly Show(const Graph& graph) const {
    return {graph,   program_, context_.timeline, placements_, labeling_,
            ledger_, plan_,    context_.mesh};
  }
  const std::vector<Charge>& charges() const { return charges_; }
  Plan TakePlan() { return std::move(plan_); }

 private:
  void FindReads() {
    for (const Node& node : program_.nodes) {
      node_reads_.emplace_back(node.inputs.size(), kNone);
    }
    output_reads_.resize(program_.outputs.size());
    for (int i = 0; i < std::ssize(context_.timeline.reads()); ++i) {
      const Read& read = context_.timeline.reads()[i];
      (read.node == kNone ? output_reads_[read.slot]
                          : node_reads_[read.node][read.slot]) = i;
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
    ASSIGN_OR_RETURN(Reshard reshard,
                     reshards_.Find(tensor, all[labeling_.produced[tensor]],
                                    all[labeling_.read[read]]));
    reshard.once = labeling_.Once(program_, tensor);
    reshard.overlapped =
        context_.timeline.reads()[read].beside != kNone ||
        RunsBesideOwnPhase(program_, context_.timeline.reads()[read], reshard);
    return reshard;
  }

  void Clock(int read, const Reshard& reshard) {
    if (reshard.cost.seconds() == 0) return;
    const Read& at = context_.timeline.reads()[read];
    Charge& charge =
        charges_.emplace_back(Charge{at.moment, at.node, at.tensor});
    // Trainers put weights and their gradients in buckets.
    if (program_.tensors[at.tensor].kind == TensorKind::kActivation) {
      charge.lanes.launches =
          static_cast<double>(reshard.cost.collectives) * launch_seconds_;
    }
    if (RunsBesideOwnPhase(program_, at, reshard)) {
      charge.lanes.beside = reshard.cost.seconds();
    } else {
      charge.lanes.OfReshard(at, reshard.once) = reshard.cost.seconds();
      charge.beside = at.beside;
    }
  }

  // Returns an index into the plan's `placed`.
  absl::StatusOr<int> InternPlaced(int index) {
    const Node& node = program_.nodes[index];
    const Strategy& strategy = decisions_.strategies[index];
    std::vector<int> details = {node.op};
    for (const int read : node_reads_[index]) {
      if (read == kNone) continue;
      const Read& at = context_.timeline.reads()[read];
      const bool moves = ledger_.accesses[read] == Access::kResharded;
      details.insert(details.end(),
                     {ledger_.accesses[read] == Access::kReused
                          ? kNone
                          : labeling_.produced[at.tensor],
                      moves && labeling_.Once(program_, at.tensor),
                      moves && at.beside != kNone,
                      moves && context_.IsBucketed(at.tensor)});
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
    const Cluster& cluster = context_.pricing.cluster;
    const Cost kernel =
        KernelCost(op.signature, strategy.cuts, context_.mesh, cluster);
    const Cost kernel_cost = Repeated(kernel, plan_.microbatches);
    Cost step_cost;
    for (const Reshard& reshard : reshards) step_cost += plan_.InStep(reshard);
    step_cost += kernel_cost;
    kernel_seconds_.push_back(kernel.seconds());
    plan_.placed.push_back({Price(op.signature, strategy, op.inputs,
                                  std::move(reshards), context_.mesh, cluster),
                            op.input_ties, op.output_ties,
                            labeling_.scratch[index], kernel_cost, step_cost});
    return entry->second;
  }

  std::string NameOf(int tensor) const {
    return tensor == kNone ? "" : program_.tensors[tensor].name;
  }

  absl::Status AddNode(const Graph& graph, int index) {
    const Node& node = program_.nodes[index];
    Plan::Node& planned =
        plan_.nodes.emplace_back(Plan::Node{.role = node.role,
                                            .backward_of = node.backward_of,
                                            .segment = node.segment,
                                            .given_for = node.given_for});
    Graph::Node& stated = planned.node;
    if (node.role == Role::kForward) {
      stated = graph.nodes[index];
    } else if (node.role == Role::kReplay) {
      stated = graph.nodes[node.backward_of];
      stated.scope.clear();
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
    plan_.cost += plan_.placed[planned.placed].step_cost;
    charges_.push_back(
        {context_.timeline.MomentOf(index),
         index,
         kNone,
         {.kernels = kernel_seconds_[planned.placed],
          .launches =
              LaunchCount(program_.OpOf(index).signature) * launch_seconds_}});
    for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
      if (node_reads_[index][slot] == kNone) continue;
      Clock(node_reads_[index][slot], plan_.StrategyOf(index).reshards[slot]);
    }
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
    Clock(read, output.reshard);
    const Ending ending = Ending::Of(
        context_, held,
        placements_.bytes(
            program_.tensors[held.tensor].type)[labeling_.read[read]]);
    charges_.push_back({timeline.reads()[read].moment, kNone, held.tensor,
                        ending.ToLanes(held)});
    output.optimizer_seconds = ending.optimizer_seconds;
    if (held.sent || held.tied_stages > 0) output.send = ending.send;
    output.sends_cost =
        Repeated(ending.send, held.sent ? plan_.microbatches : 1);
    output.step_cost = plan_.InStep(output.reshard);
    output.step_cost += output.sends_cost;
    output.step_cost.compute_seconds += ending.optimizer_seconds;
    plan_.cost += output.step_cost;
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
  const double launch_seconds_;
  ReshardMemo reshards_;
  std::vector<Charge> charges_;
  std::vector<double> kernel_seconds_;  // As the plan's `placed`.
  absl::flat_hash_map<std::pair<FactorCuts, std::vector<int>>, int> placed_ids_;
  Plan plan_;
};

// Shows `use` an assembler that has run.
absl::Status WithAssembler(const PlanContext& context, const Graph& graph,
                           const Decisions& decisions,
                           absl::FunctionRef<void(Assembler&)> use) {
  const auto run = [&](const PlanContext& in, const Decisions& with) {
    Assembler assembler(in, with);
    absl::Status status = assembler.Run(graph);
    if (status.ok()) use(assembler);
    return status;
  };
  const auto& nodes = context.program.nodes;
  if (absl::c_none_of(nodes,
                      [](const Node& node) { return node.replay != kNone; })) {
    return run(context, decisions);
  }
  // The plan is that of the program without the replays that do not run.
  Placements placements(context.program, context.mesh);
  Labeling labeling = Label(context, decisions, placements);
  SettleReplays(context.program, context.timeline, labeling);
  Decisions settled = {decisions.inputs,
                       {},
                       decisions.outputs,
                       decisions.reuses,
                       labeling.replayed};
  std::vector<int> order;
  for (int node = 0; node < std::ssize(nodes); ++node) {
    if (!labeling.Runs(nodes[node])) continue;
    order.push_back(node);
    settled.strategies.push_back(decisions.strategies[node]);
  }
  Program program = context.program;
  program.Rearrange(order);
  const Timeline timeline(program);
  return run({context.mesh, context.pricing, program, timeline,
              context.dtensor_compatible, context.meter, context.counted_stop,
              context.budget, context.stages, context.autograd_compatible},
             settled);
}

}  // namespace

absl::StatusOr<Plan> Assemble(const PlanContext& context, const Graph& graph,
                              const Decisions& decisions) {
  Plan plan;
  RETURN_IF_ERROR(
      WithAssembler(context, graph, decisions, [&](Assembler& assembler) {
        Summary summary = Summarize(assembler.Show(graph));
        plan = assembler.TakePlan();
        plan.summary = std::move(summary);
      }));
  return plan;
}

absl::Status Itemize(
    const PlanContext& context, const Graph& graph, const Decisions& decisions,
    absl::FunctionRef<void(const Assembly&, absl::Span<const Charge>)> use) {
  return WithAssembler(context, graph, decisions, [&](Assembler& assembler) {
    use(assembler.Show(graph), assembler.charges());
  });
}

}  // namespace shardplan
