// Plans one stage, which without a pipeline is the whole graph.
#ifndef SHARDPLAN_CORE_SEARCH_STAGE_PLANNER_H_
#define SHARDPLAN_CORE_SEARCH_STAGE_PLANNER_H_

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/plan/context.h"
#include "core/plan/plan.h"
#include "core/program/step.h"
#include "core/search/cheapest.h"
#include "core/search/query.h"

namespace shardplan {

// Plans and bounds are summed in different orders, and without tie-breaks.
inline constexpr double kPlanRounding = 1e-8;

class StagePlanner {
 public:
  // Borrows all but `stages`. In a pipeline, `mesh` is one stage's.
  StagePlanner(const ProcessMesh& mesh, RuleBook& rules,
               const GraphQuery& query, const Pricing& pricing,
               ProcessGroup stages = {});
  StagePlanner(const StagePlanner&) = delete;
  StagePlanner& operator=(const StagePlanner&) = delete;

  WorkMeter& meter() { return meter_; }

  // Of all its searches so far.
  int64_t solver_work() const { return solver_work_; }

  // With the query's gap. See FindCheapest.
  absl::StatusOr<SearchResult> Search(const PlanContext& context,
                                      bool wants_least_peak);

  // Makes the step's program, and shows it to `use` with the given budget.
  absl::Status With(const Graph& graph, const StepOptions& options,
                    const Schedule& schedule, int64_t budget,
                    absl::FunctionRef<absl::Status(const PlanContext&)> use);

  // By the query's policy. If none is found that fits, it is the one with the
  // least memory. Any bound is on the schedule's length times the amortized
  // time.
  absl::StatusOr<Plan> Run(const Graph& graph, const StepOptions& options,
                           const Schedule& schedule, int64_t budget);

 private:
  absl::StatusOr<Plan> PlanBySearch(const PlanContext& context,
                                    const Graph& graph);

  const ProcessMesh& mesh_;
  RuleBook& rules_;
  const GraphQuery& query_;
  const Pricing& pricing_;
  const ProcessGroup stages_;
  WorkMeter meter_;  // All stages share it.
  const Stop counted_stop_;
  int64_t solver_work_ = 0;
};

inline bool Fits(const Plan& plan) {
  return plan.memory_budget_bytes == 0 ||
         plan.peak_memory_bytes <= plan.memory_budget_bytes;
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_STAGE_PLANNER_H_
