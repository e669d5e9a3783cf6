#include "core/search/formulation.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "core/plan/ledger.h"

namespace shardplan {

Formulation::Formulation(const PlanContext& context, const Space& space,
                         const Weights& weights, CostOptions options)
    : context_(context),
      space_(space),
      weights_(weights),
      choices_(context, space, weights.sheet(), builder_),
      has_split_tensors_(AddTensorCosts(context, space, weights.sheet(),
                                        options, choices_, builder_)) {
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

TimeSheet Formulation::Clock(const solver::Values& values) const {
  const Labeling labeling = choices_.Label(values);
  return choices_.Clock(values, labeling,
                        Tally(context_.program, context_.timeline,
                              space_.placements(), labeling));
}

solver::Outcome Formulation::Evaluate(const solver::Values& values) {
  const Schedule& schedule = context_.program.schedule;
  const Labeling labeling = choices_.Label(values);
  Ledger ledger =
      Tally(context_.program, context_.timeline, space_.placements(), labeling);
  const TimeSheet sheet = choices_.Clock(values, labeling, ledger);
  const double cost = weights_.Weigh(sheet);
  const double seconds = context_.program.overlap
                             ? sheet.Total(schedule).Amortized(schedule)
                             : cost;
  const double peak = *absl::c_max_element(ledger.bytes);
  if ((context_.budget == 0 || peak <= static_cast<double>(context_.budget)) &&
      std::pair(seconds, peak) <
          std::pair(quickest_.seconds, quickest_.peak_bytes)) {
    quickest_ = {values, seconds, peak};
  }
  return {cost, std::move(ledger.bytes)};
}

}  // namespace shardplan
