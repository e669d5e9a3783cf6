#include "core/search/formulation.h"

#include <utility>

#include "core/plan/ledger.h"

namespace shardplan {

Formulation::Formulation(const PlanContext& context, const Space& space,
                         CostOptions options)
    : context_(context),
      space_(space),
      choices_(context, space, builder_),
      has_split_tensors_(
          AddTensorCosts(context, space, options, choices_, builder_)) {
  builder_.Build(problem_);
  for (const Read& read : context.timeline.reads()) {
    const int type = context.program.tensors[read.tensor].type;
    problem_.most_cost += space.Seconds(type).max_allowed();
  }
  problem_.moments = context.timeline.moments();
  problem_.evaluate = [this](const solver::Values& values) {
    return Evaluate(values);
  };
}

solver::Outcome Formulation::Evaluate(const solver::Values& values) const {
  const Program& program = context_.program;
  const Labeling labeling = choices_.Label(values);
  Ledger ledger =
      Tally(program, context_.timeline, space_.placements(), labeling);
  double seconds = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    seconds += problem_.variables[i].costs[values[i]];
  }
  for (size_t i = 0; i < ledger.accesses.size(); ++i) {
    if (ledger.accesses[i] != Access::kResharded) continue;
    const int tensor = context_.timeline.reads()[i].tensor;
    seconds += space_.Seconds(program.tensors[tensor].type)
                   .at(labeling.produced[tensor], labeling.read[i]);
  }
  return {seconds, std::move(ledger.bytes)};
}

}  // namespace shardplan
