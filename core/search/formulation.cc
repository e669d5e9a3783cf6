#include "core/search/formulation.h"

#include <utility>

#include "core/plan/ledger.h"

namespace shardplan {

Formulation::Formulation(const PlanContext& context, const Space& space,
                         CostOptions options)
    : context_(context),
      space_(space),
      weights_(context),
      choices_(context, space, weights_, builder_),
      can_align_(AddTensorCosts(context, space, weights_, options, choices_,
                                builder_)) {
  builder_.Build(problem_);
  for (const Read& read : context.timeline.reads()) {
    problem_.most_cost += space.Seconds(read.tensor).max_allowed();
  }
  problem_.moments = context.timeline.moments();
  problem_.hinges = weights_.hinges();
  problem_.evaluate = [this](const solver::Values& values) {
    return Evaluate(values);
  };
}

solver::Outcome Formulation::Evaluate(const solver::Values& values) const {
  const Labeling labeling = choices_.Label(values);
  Ledger ledger =
      Tally(context_.program, context_.timeline, space_.placements(), labeling);
  solver::Outcome outcome =
      weights_.Weigh(choices_.Clock(values, labeling, ledger));
  outcome.usage = std::move(ledger.bytes);
  return outcome;
}

}  // namespace shardplan
