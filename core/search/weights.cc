#include "core/search/weights.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace shardplan {
Weights::Weights(const PlanContext& context)
    : timeline_(context.timeline),
      once_{1 / context.program.schedule.Length()},
      kind_of_(timeline_.phases().size()),
      kinds_(1) {
  const Program& program = context.program;
  // Phases are alike if they run the same ops, with the same tensors beside.
  std::vector<std::vector<int>> traits(kind_of_.size());
  for (const Read& read : timeline_.reads()) {
    if (read.beside == kNone) continue;
    traits[read.beside].push_back(program.tensors[read.tensor].type);
  }
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    std::vector<int>& own = traits[timeline_.PhaseAt(timeline_.MomentOf(node))];
    if (!own.empty()) own.push_back(program.nodes[node].op);
  }
  absl::flat_hash_map<std::vector<int>, int> known = {{{}, 0}};
  const double once = once_.base;
  const double contention = context.pricing.cluster.overheads().contention;
  const double bare = 1 - contention;
  for (size_t phase = 0; phase < traits.size(); ++phase) {
    const auto [entry, is_new] =
        known.try_emplace(std::move(traits[phase]), kinds_.size());
    kind_of_[phase] = entry->second;
    if (!is_new) continue;
    const int special = hinges_++;
    const int usual = hinges_++;
    kinds_.push_back(
        {{1, {{special, -once}, {usual, once - 1}}},
         {contention, {{special, bare * once}, {usual, bare * (1 - once)}}},
         {contention * once, {{special, bare * once}}}});
  }
}

solver::Outcome Weights::Weigh(const TimeSheet& seconds) const {
  solver::Outcome outcome = {.excesses = std::vector<double>(hinges_)};
  for (int phase = 0; phase < std::ssize(kind_of_); ++phase) {
    const Lanes& lanes = seconds.phases()[phase];
    const Kind& kind = At(phase);
    double excesses[2] = {};
    outcome.cost += OfEnding(lanes);
    for (const auto& [weight, own] :
         {std::pair(&kind.kernels, lanes.kernels),
          std::pair(&kind.beside, lanes.beside),
          std::pair(&kind.beside_once, lanes.beside_once)}) {
      outcome.cost += weight->base * own;
      for (const auto [hinge, excess] : weight->slopes) {
        excesses[hinge % 2] += excess * own;
        outcome.excesses[hinge] += excess * own;
      }
    }
    outcome.surcharge +=
        std::max(excesses[0], 0.0) + std::max(excesses[1], 0.0);
  }
  outcome.cost += outcome.surcharge;
  return outcome;
}

}  // namespace shardplan
