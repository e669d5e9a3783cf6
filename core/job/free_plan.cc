#include "core/job/free_plan.h"

#include <algorithm>
#include <utility>

#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// Closing the last of a gap takes most of a search's time.
constexpr double kRelativeGap = 0.02;
// The most candidates to start from, and how much slower than the first.
constexpr int kMostStarts = 3;
constexpr double kMostSlowdown = 1.05;
// Searches poll their Stop after equal amounts of work. After so many polls no
// other one starts, and after the second number the current one is given up.
constexpr int64_t kPollsToStart = 300;
constexpr int64_t kMostPolls = 2500;

}  // namespace

absl::StatusOr<FoundFreePlan> SearchFreely(
    const Job& job, absl::Span<const Candidate> candidates,
    const RuleRegistry& rules, const Stop& stop) {
  int64_t polls = 0;
  const Stop counted(
      [&] {
        return ++polls > kMostPolls ? absl::ResourceExhaustedError("")
                                    : stop.Check();
      },
      [&](int64_t bytes) { return stop.Expect(bytes); });
  const double named_seconds = candidates.front().step_seconds;
  JobAnswer::FreePlan best = {.step_seconds = named_seconds};
  const auto take = [&](const Plan& plan, int index, LayoutRequest request) {
    best = {.step_seconds = plan.seconds(),
            .peak_memory_bytes = plan.peak_memory_bytes,
            .gain = 1 - plan.seconds() / named_seconds,
            .candidate = index,
            .parallelism = plan.description.value().parallelism,
            .request = std::move(request)};
  };
  bool cut_short = false;
  for (int i = 0; i < std::min<int64_t>(std::ssize(candidates), kMostStarts) &&
                  candidates[i].step_seconds <= kMostSlowdown * named_seconds &&
                  polls < kPollsToStart;
       ++i) {
    LayoutRequest request = FreeRequestFor(job, candidates[i].layout);
    request.query.relative_gap = kRelativeGap;
    const absl::StatusOr<Plan> plan = PlanRequest(request, rules, counted);
    if (plan.ok() && plan->seconds() < best.step_seconds) {
      take(*plan, i, std::move(request));
    }
    // It is no error of the job's if the search is too large, or no plan fits.
    if (absl::IsResourceExhausted(plan.status())) {
      cut_short |= i == 0;
    } else if (!absl::IsFailedPrecondition(plan.status())) {
      RETURN_IF_ERROR(plan.status());
    }
  }
  if (!best.request) {
    LayoutRequest request = RequestFor(job, candidates.front().layout);
    ASSIGN_OR_RETURN(const Plan plan, PlanRequest(request, rules, stop));
    take(plan, 0, std::move(request));
  }
  return FoundFreePlan{std::move(best), cut_short};
}

}  // namespace shardplan
