#include "core/job/candidate.h"

#include <utility>

#include "core/base/status_macros.h"
#include "core/job/accuracy.h"

namespace shardplan {
namespace {

Candidate::Stage StageOf(Plan& plan, int warmup) {
  return {plan.peak_memory_bytes, plan.summary.memory,
          std::move(plan.summary.memory_curve), warmup};
}

}  // namespace

absl::StatusOr<Candidate> PriceLayout(const Job& job, const Layout& layout,
                                      const RuleRegistry& rules,
                                      const Stop& stop) {
  ASSIGN_OR_RETURN(Plan plan,
                   PlanRequest(RequestFor(job, layout), rules, stop));
  Candidate candidate = {.layout = layout,
                         .step_seconds = plan.seconds(),
                         .peak_memory_bytes = plan.peak_memory_bytes,
                         .fits = plan.peak_memory_bytes <= MemoryBudget(job),
                         .microbatches = plan.microbatches,
                         .cost = plan.cost,
                         .hidden_seconds = plan.hidden_seconds,
                         .idle_seconds = plan.idle_seconds,
                         .time = plan.summary.time};
  if (!plan.pipeline) {
    candidate.stages.push_back(StageOf(plan, /*warmup=*/0));
    return candidate;
  }
  Plan::Pipeline& pipeline = *plan.pipeline;
  for (size_t i = 0; i < pipeline.plans.size(); ++i) {
    Plan& stage = pipeline.plans[i];
    if (stage.cost == plan.cost) candidate.time = stage.summary.time;
    candidate.stages.push_back(StageOf(stage, pipeline.stages[i].warmup));
  }
  candidate.chunks = std::move(pipeline.chunks);
  return candidate;
}

}  // namespace shardplan
