#include "core/search/cheapest.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"
#include "core/search/formulation.h"
#include "core/search/space.h"
#include "core/solver/solver.h"

namespace shardplan {
namespace {

// The solver's work is limited in proportion to the problem, within bounds.
constexpr int64_t kLeastSolverWork = 4'000'000'000;
constexpr int64_t kSweepsOfWork = 200;
// Close enough to tell whether the budget matters.
constexpr double kRoughGap = 0.01;
// As measured on long chains of ordinary ops.
constexpr int64_t kFormulationBytesPerNode = 1024;

class Searcher {
 public:
  Searcher(const PlanContext& context, bool wants_least_peak)
      : context_(context),
        wants_least_peak_(wants_least_peak),
        entries_("graph", kMaxSearchEntries, context.pricing.stop),
        space_(context, entries_) {
    if (context.budget > 0) budget_ = static_cast<double>(context.budget);
  }

  absl::StatusOr<SearchResult> Run(double gap) {
    const Program& program = context_.program;
    RETURN_IF_ERROR(space_.Build());
    const bool overflows = LeastStoredBytes() > budget_;
    if (overflows && !wants_least_peak_) return SearchResult{.fits = false};
    // Only the problem with memory has replays, even pinned ones.
    // Hinges take too many rounds to be priced twice.
    options_.counts_memory =
        overflows || (program.overlap && context_.budget > 0) ||
        absl::c_any_of(program.nodes, [](const Node& node) {
          return node.replay != kNone && node.recompute == Recompute::kAlways;
        });
    RETURN_IF_ERROR(Search(gap));
    // This leaves the bound as it is, so it pays only if the gap is far off.
    if (can_align_ && fits() && !WithinGap(3 * gap)) {
      options_.aligns_readers = true;
      RETURN_IF_ERROR(Try(std::max(gap, kRoughGap)).status());
    }
    const double tie_breaks =
        space_.tie_break() *
        static_cast<double>(context_.timeline.reads().size());
    return SearchResult{std::move(decisions_), fits(), peak_bytes_,
                        std::max(0.0, bound_ - tie_breaks - rounding_), work_};
  }

 private:
  // Memory makes the problem larger, so first see whether it matters.
  absl::Status Search(double gap) {
    const bool budgeted = budget_ != solver::kForbidden;
    for (const double first_gap :
         {budgeted ? std::max(gap, kRoughGap) : gap, gap}) {
      if (options_.counts_memory || WithinGap(gap)) break;
      ASSIGN_OR_RETURN(const bool fitted, Try(first_gap));
      options_.counts_memory = !fitted;
      if (first_gap == gap) break;
    }
    return options_.counts_memory ? Try(gap).status() : absl::OkStatus();
  }

  double LeastStoredBytes() const {
    double bytes = 0;
    for (int input = 0; input < context_.program.input_count; ++input) {
      const Tensor& tensor = context_.program.tensors[input];
      double least = solver::kForbidden;
      for (const int label : *space_.OfInput(input).own.outputs[0]) {
        least = std::min(least, space_.placements().StoredBytes(tensor, label));
      }
      if (tensor.persistent) bytes += least;
    }
    return bytes;
  }

  bool fits() const { return seconds_ != solver::kForbidden; }

  bool WithinGap(double gap) const {
    return fits() && seconds_ <= bound_ * (1 + gap + solver::kRounding);
  }

  // Keeps what it finds, unless an earlier plan fits and is no worse. So if
  // none fits, the one left is from the search for the least peak, which a
  // caller can repeat. Returns whether it fits.
  absl::StatusOr<bool> Try(double gap) {
    RETURN_IF_ERROR(context_.pricing.stop.Expect(
        kFormulationBytesPerNode * std::ssize(context_.program.nodes)));
    Formulation formulation(context_, space_, options_);
    solver::Problem& problem = formulation.problem();
    if (options_.counts_memory) problem.usage_limit = budget_;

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
    // A search holds its messages twice, and the one for the least peak has
    // tables of its own.
    const int64_t copies = options_.counts_memory ? 4 : 2;
    RETURN_IF_ERROR(context_.pricing.stop.Expect(copies * solver_entries *
                                                 int64_t{sizeof(double)}));

    ASSIGN_OR_RETURN(
        const solver::Result result,
        solver::Solve(
            problem,
            {.relative_gap = gap,
             .work_limit = std::clamp(kSweepsOfWork * sweep_work,
                                      kLeastSolverWork, kMaxSolverWork.value),
             .wants_least_peak = wants_least_peak_,
             .stop = [&] { return context_.pricing.stop.Check(); }}));
    work_ += result.work;
    if (!options_.aligns_readers) bound_ = std::max(bound_, result.lower_bound);
    rounding_ = problem.most_cost * std::numeric_limits<double>::epsilon();
    can_align_ = formulation.can_align();
    const bool fitted = result.peak_usage <= budget_;
    if (!fits() || (fitted && result.cost < seconds_)) {
      decisions_ = formulation.Decide(result.values);
      seconds_ = fitted ? result.cost : solver::kForbidden;
      peak_bytes_ = result.peak_usage;
    }
    return fitted;
  }

  const PlanContext& context_;
  const bool wants_least_peak_;
  WorkMeter entries_;
  Space space_;
  CostOptions options_;
  double budget_ = solver::kForbidden;
  double bound_ = 0;
  int64_t work_ = 0;
  double rounding_ = 0;  // What may be lost beside the highest options' costs.
  bool can_align_ = false;
  // The best so far.
  double seconds_ = solver::kForbidden;  // Amortized, if it fits.
  double peak_bytes_ = 0;
  Decisions decisions_;
};

}  // namespace

absl::StatusOr<SearchResult> FindCheapest(const PlanContext& context,
                                          double relative_gap,
                                          bool wants_least_peak) {
  return Searcher(context, wants_least_peak).Run(relative_gap);
}

}  // namespace shardplan
