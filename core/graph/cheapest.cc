#include "core/graph/cheapest.h"

#include <algorithm>
#include <utility>

#include "core/base/status_macros.h"
#include "core/graph/formulation.h"
#include "core/graph/space.h"
#include "core/solver/solver.h"

namespace shardplan {
namespace {

// The solver's work is limited in proportion to the problem, within bounds.
constexpr int64_t kLeastSolverWork = 1'000'000'000;
constexpr int64_t kSweepsOfWork = 200;
// Close enough to tell whether the budget matters.
constexpr double kRoughGap = 0.01;

struct Attempt {
  Decisions decisions;
  solver::Result result;
  bool has_split_tensors;
};

class Searcher {
 public:
  explicit Searcher(const PlanningJob& job)
      : job_(job),
        entries_("graph", kMaxSearchEntries, job.pricing.stop),
        space_(job, entries_) {
    const int64_t budget = job.pricing.cluster.memory_bytes();
    if (budget > 0) budget_ = static_cast<double>(budget);
  }

  absl::StatusOr<Finding> Run(double gap) {
    RETURN_IF_ERROR(space_.Build());
    // Memory makes the problem larger, so first see whether it matters.
    Formulation::Options options;
    const bool budgeted = budget_ != solver::kForbidden;
    ASSIGN_OR_RETURN(Attempt best,
                     Try(options, budgeted ? std::max(gap, kRoughGap) : gap));
    if (budgeted && gap < kRoughGap && Fits(best) && !WithinGap(best, gap)) {
      RETURN_IF_ERROR(Improve(options, gap, best));
    }
    if (budgeted && (!Fits(best) || outgrown_)) {
      options.counts_memory = true;
      RETURN_IF_ERROR(Improve(options, gap, best));
    }
    if (best.has_split_tensors && Fits(best) && !WithinGap(best, gap)) {
      options.charges_in_full = true;
      RETURN_IF_ERROR(Improve(options, std::max(gap, kRoughGap), best));
    }
    const double tie_breaks =
        space_.tie_break() * static_cast<double>(job_.timeline.reads().size());
    return Finding{std::move(best.decisions),
                   std::max(0.0, bound_ - tie_breaks)};
  }

 private:
  bool Fits(const Attempt& attempt) const {
    return attempt.result.peak_usage <= budget_;
  }

  bool WithinGap(const Attempt& attempt, double gap) const {
    return attempt.result.cost <= bound_ * (1 + gap);
  }

  absl::Status Improve(Formulation::Options options, double gap,
                       Attempt& best) {
    ASSIGN_OR_RETURN(Attempt attempt, Try(options, gap));
    outgrown_ = !Fits(attempt);
    if (!Fits(best) ||
        (Fits(attempt) && attempt.result.cost < best.result.cost)) {
      best = std::move(attempt);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Attempt> Try(Formulation::Options options, double gap) {
    Formulation formulation(job_, space_, options);
    solver::Problem& problem = formulation.problem();
    if (options.counts_memory) problem.usage_limit = budget_;

    WorkMeter entries = entries_;
    int64_t sweep_work = 0;
    for (const solver::Variable& variable : problem.variables) {
      entries.Add(std::ssize(variable.costs));
    }
    for (const auto& term : problem.terms) {
      for (const auto& [variable, labels, count] : term->ports()) {
        entries.Add(count);
        sweep_work += int64_t{count} * count / 2 + 4 * std::ssize(labels);
      }
    }
    RETURN_IF_ERROR(entries.Check());

    ASSIGN_OR_RETURN(
        solver::Result result,
        solver::Solve(
            problem,
            {.relative_gap = gap,
             .work_limit = std::clamp(kSweepsOfWork * sweep_work,
                                      kLeastSolverWork, kMaxSolverWork.value),
             .stop = [&] { return job_.pricing.stop.Check(); }}));
    if (!options.charges_in_full) bound_ = std::max(bound_, result.lower_bound);
    return Attempt{formulation.Decide(result.values), std::move(result),
                   formulation.has_split_tensors()};
  }

  const PlanningJob& job_;
  WorkMeter entries_;
  Space space_;
  double budget_ = solver::kForbidden;
  double bound_ = 0;
  bool outgrown_ = false;  // Whether the latest attempt exceeded the budget.
};

}  // namespace

absl::StatusOr<Finding> FindCheapest(const PlanningJob& job,
                                     double relative_gap) {
  return Searcher(job).Run(relative_gap);
}

}  // namespace shardplan
