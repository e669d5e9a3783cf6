#include "core/job/free_plan.h"

#include <utility>

#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// Closing the last of a gap takes most of a search's time.
constexpr double kRelativeGap = 0.03;

}  // namespace

absl::StatusOr<JobAnswer::FreePlan> SearchFreely(
    const Job& job, absl::Span<const Candidate> candidates,
    const RuleRegistry& rules, const Stop& stop) {
  const Candidate& named = candidates.front();
  LayoutRequest request = FreeRequestFor(job, named.layout);
  request.query.relative_gap = kRelativeGap;
  absl::StatusOr<Plan> plan = PlanRequest(request, rules, stop);
  if (!plan.ok() && !absl::IsFailedPrecondition(plan.status()) &&
      !absl::IsResourceExhausted(plan.status())) {
    return plan.status();
  }
  if (!plan.ok() || plan->seconds() >= named.step_seconds) {
    request = RequestFor(job, named.layout);
    ASSIGN_OR_RETURN(plan, PlanRequest(request, rules, stop));
  }
  return JobAnswer::FreePlan{
      .step_seconds = plan->seconds(),
      .peak_memory_bytes = plan->peak_memory_bytes,
      .gain = 1 - plan->seconds() / named.step_seconds,
      .parallelism = plan->description.value().parallelism,
      .request = std::move(request)};
}

}  // namespace shardplan
