#include "core/search/cheapest.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/status_macros.h"
#include "core/search/formulation.h"
#include "core/search/space.h"
#include "core/solver/solver.h"

namespace shardplan {
namespace {

// The solver's work is limited in proportion to the problem, within bounds.
constexpr int64_t kLeastSolverWork = 1'000'000'000;
constexpr int64_t kLeastExactWork = 4'000'000'000;
constexpr int64_t kSweepsOfWork = 200;
// Close enough to tell whether the budget matters.
constexpr double kRoughGap = 0.01;
// As measured on long chains of ordinary ops.
constexpr int64_t kFormulationBytesPerNode = 1024;

class Searcher {
 public:
  explicit Searcher(const PlanContext& context)
      : context_(context),
        entries_("graph", kMaxSearchEntries, context.pricing.stop),
        space_(context, entries_) {
    const int64_t budget = context.pricing.cluster.memory_bytes();
    if (budget > 0) budget_ = static_cast<double>(budget);
  }

  absl::StatusOr<SearchResult> Run(double gap) {
    RETURN_IF_ERROR(space_.Build());
    // Memory makes the problem larger, so first see whether it matters.
    CostOptions options;
    bool memory_matters = LeastStoredBytes() > budget_;
    const bool budgeted = budget_ != solver::kForbidden;
    for (const double first_gap :
         {budgeted ? std::max(gap, kRoughGap) : gap, gap}) {
      if (memory_matters || WithinGap(gap)) break;
      ASSIGN_OR_RETURN(const bool fits, Try(options, first_gap));
      memory_matters = !fits;
      if (first_gap == gap) break;
    }
    if (memory_matters) {
      options.counts_memory = true;
      RETURN_IF_ERROR(Try(options, gap).status());
    }
    if (has_split_tensors_ && Fits(result_) && !WithinGap(gap)) {
      options.aligns_readers = true;
      RETURN_IF_ERROR(Try(options, std::max(gap, kRoughGap)).status());
    }
    const double tie_breaks =
        space_.tie_break() *
        static_cast<double>(context_.timeline.reads().size());
    return SearchResult{std::move(decisions_),
                        std::max(0.0, bound_ - tie_breaks - rounding_)};
  }

 private:
  double LeastStoredBytes() const {
    double bytes = 0;
    for (int input = 0; input < context_.program.input_count; ++input) {
      double least = solver::kForbidden;
      for (const int label : *space_.OfInput(input).own.outputs[0]) {
        least = std::min(least, space_.placements().StoredBytes(
                                    context_.program.tensors[input], label));
      }
      bytes += least;
    }
    return bytes;
  }

  bool Fits(const solver::Result& result) const {
    return result.peak_usage <= budget_;
  }

  bool WithinGap(double gap) const {
    return Fits(result_) &&
           result_.cost <= bound_ * (1 + gap + solver::kRounding);
  }

  // Keeps what it finds, unless an earlier plan fits and is no worse. So if
  // none fits, the one left is from the search for the least peak, which a
  // caller can repeat. Returns whether it fits.
  absl::StatusOr<bool> Try(CostOptions options, double gap) {
    RETURN_IF_ERROR(context_.pricing.stop.Expect(
        kFormulationBytesPerNode * std::ssize(context_.program.nodes)));
    Formulation formulation(context_, space_, options);
    solver::Problem& problem = formulation.problem();
    if (options.counts_memory) problem.usage_limit = budget_;

    WorkMeter entries = entries_;
    int64_t solver_entries = 0;
    int64_t sweep_work = 0;
    for (const solver::Variable& variable : problem.variables) {
      solver_entries += std::ssize(variable.costs);
    }
    for (const auto& term : problem.terms) {
      for (const auto& [variable, labels, count] : term->ports()) {
        solver_entries += count;
        sweep_work += int64_t{count} * count / 2 + 4 * std::ssize(labels);
      }
    }
    entries.Add(solver_entries);
    RETURN_IF_ERROR(entries.Check());
    // The search for the least peak has tables of its own.
    const int64_t searches = options.counts_memory ? 2 : 1;
    RETURN_IF_ERROR(context_.pricing.stop.Expect(searches * solver_entries *
                                                 int64_t{sizeof(double)}));

    ASSIGN_OR_RETURN(
        solver::Result result,
        solver::Solve(problem,
                      {.relative_gap = gap,
                       .work_limit = std::clamp(
                           kSweepsOfWork * sweep_work,
                           gap == 0 ? kLeastExactWork : kLeastSolverWork,
                           kMaxSolverWork.value),
                       .stop = [&] { return context_.pricing.stop.Check(); }}));
    if (!options.aligns_readers) bound_ = std::max(bound_, result.lower_bound);
    rounding_ = problem.most_cost * std::numeric_limits<double>::epsilon();
    has_split_tensors_ = formulation.has_split_tensors();
    const bool fits = Fits(result);
    if (!Fits(result_) || (fits && result.cost < result_.cost)) {
      decisions_ = formulation.Decide(result.values);
      result_ = std::move(result);
    }
    return fits;
  }

  const PlanContext& context_;
  WorkMeter entries_;
  Space space_;
  double budget_ = solver::kForbidden;
  double bound_ = 0;
  double rounding_ = 0;  // What may be lost beside the highest options' costs.
  bool has_split_tensors_ = false;
  // The best so far.
  solver::Result result_ = {.cost = solver::kForbidden,
                            .peak_usage = solver::kForbidden};
  Decisions decisions_;
};

}  // namespace

absl::StatusOr<SearchResult> FindCheapest(const PlanContext& context,
                                          double relative_gap) {
  return Searcher(context).Run(relative_gap);
}

}  // namespace shardplan
