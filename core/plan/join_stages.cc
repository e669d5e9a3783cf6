#include "core/plan/join_stages.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"

namespace shardplan {
namespace {

// Adds the transfers of the activations, then those of their gradients.
void AddTransfers(const Split& split, const std::vector<StageGraph>& stages,
                  Plan::Pipeline& pipeline) {
  struct Arrival {
    std::string name;
    int gradient = kNone;  // Among the receiver's outputs.
  };
  absl::flat_hash_map<std::pair<int, int>, Arrival> arrivals;  // By origin.
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const Plan& plan = pipeline.plans[stage];
    absl::flat_hash_map<absl::string_view, int> gradients;
    for (int i = 0; i < std::ssize(plan.outputs); ++i) {
      gradients[plan.outputs[i].gradient_of] = i;
    }
    for (size_t i = 0; i < plan.inputs.size(); ++i) {
      const std::string& name = plan.inputs[i].name;
      const auto [tensor, chunk] = stages[stage].inputs[i];
      arrivals[{tensor, chunk}] = {
          name, gradients.try_emplace(name, kNone).first->second};
    }
  }
  std::vector<Plan::Pipeline::Transfer> backwards;
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const Plan& plan = pipeline.plans[stage];
    std::vector<std::string> given(plan.outputs.size());
    for (const Plan::Node& node : plan.nodes) {
      if (node.given_for != kNone) given[node.given_for] = node.node.outputs[0];
    }
    for (int i = 0; i < std::ssize(stages[stage].outputs); ++i) {
      const auto [tensor, to] = stages[stage].outputs[i];
      if (to == kNone) continue;
      const int from =
          ChunkOf(split, plan.nodes[plan.outputs[i].after_node].segment);
      const Arrival& arrival = arrivals.at({tensor, to});
      pipeline.transfers.push_back({from, to, i, arrival.name});
      if (!given[i].empty())
        backwards.push_back({to, from, arrival.gradient, given[i]});
    }
  }
  absl::c_stable_sort(pipeline.transfers, [](const auto& a, const auto& b) {
    return a.from_chunk < b.from_chunk;
  });
  absl::c_stable_sort(backwards, [](const auto& a, const auto& b) {
    return a.from_chunk > b.from_chunk;
  });
  pipeline.transfers.insert(pipeline.transfers.end(), backwards.begin(),
                            backwards.end());
}

void AddNames(const Program& whole, const std::vector<StageGraph>& stages,
              Plan::Pipeline& pipeline) {
  std::map<int, std::vector<int>> tied;  // Chunks, by parameter.
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    for (size_t i = 0; i < stages[stage].inputs.size(); ++i) {
      const auto [tensor, chunk] = stages[stage].inputs[i];
      const Graph::Input& input = stages[stage].graph.inputs[i];
      if (input.tied_stages > 0) tied[tensor].push_back(chunk);
      if (input.name == whole.tensors[tensor].name) continue;
      pipeline.stages[stage].aliases.emplace_back(input.name,
                                                  whole.tensors[tensor].name);
    }
  }
  for (auto& [tensor, chunks] : tied) {
    absl::c_sort(chunks);
    pipeline.tied_parameters.push_back(
        {whole.tensors[tensor].name, std::move(chunks)});
  }
}

}  // namespace

Plan JoinStages(const Program& whole, const Split& split, Schedule schedule,
                int mesh_dim, const std::vector<StageGraph>& stages,
                std::vector<Plan> plans) {
  const Plan& busiest = *absl::c_max_element(
      plans,
      [](const Plan& a, const Plan& b) { return a.seconds() < b.seconds(); });
  Plan joined = {.cost = busiest.cost,
                 .hidden_seconds = busiest.hidden_seconds,
                 .microbatches = busiest.microbatches,
                 .memory_budget_bytes = busiest.memory_budget_bytes};
  Plan::Pipeline& pipeline =
      joined.pipeline.emplace(Plan::Pipeline{mesh_dim, std::move(plans)});
  std::vector<StageTime> times;
  double most = 0;
  double sum = 0;
  for (schedule.stage = 0; schedule.stage < schedule.stages; ++schedule.stage) {
    Plan& plan = pipeline.plans[schedule.stage];
    plan.lower_bound_seconds.reset();
    joined.peak_memory_bytes =
        std::max(joined.peak_memory_bytes, plan.peak_memory_bytes);
    pipeline.stages.push_back({schedule.Warmup()});
    times.push_back(plan.time);
    most = std::max(most, plan.time.Amortized(schedule));
    sum += plan.time.Amortized(schedule);
  }
  const double seconds =
      std::max(StepSeconds(schedule, most, sum), RunSchedule(schedule, times));
  joined.idle_seconds = std::max(0.0, seconds - joined.seconds());

  for (int chunk = 0; chunk < std::ssize(split); ++chunk) {
    const int first = chunk == 0 ? 0 : split[chunk - 1];
    const StageTime& time = times[chunk % schedule.stages];
    pipeline.chunks.push_back({chunk % schedule.stages, first,
                               split[chunk] - first,
                               time.forward_seconds[chunk / schedule.stages],
                               time.backward_seconds[chunk / schedule.stages]});
  }
  AddTransfers(split, stages, pipeline);
  AddNames(whole, stages, pipeline);
  return joined;
}

}  // namespace shardplan
