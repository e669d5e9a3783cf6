// Minimises a Problem, and says how far from optimal the result can be.
// docs/internals/search.md explains the method.
#ifndef SHARDPLAN_CORE_SOLVER_SOLVER_H_
#define SHARDPLAN_CORE_SOLVER_SOLVER_H_

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

struct Options {
  // The search ends once cost <= lower bound * (1 + relative_gap).
  double relative_gap = 0.01;
  // Or soon after this much work, though not before it has a choice to return.
  // A unit is about a nanosecond. If no choice fits by then, as much again goes
  // into the search for the least usage.
  int64_t work_limit = 1'000'000'000;
  // If not, that search ends as soon as it knows that no choice fits.
  bool wants_least_peak = true;
  // Polled often. It gives the error to end with, or OK to go on.
  std::function<absl::Status()> stop;
};

struct Result {
  Values values;
  double cost = 0;
  double peak_usage = 0;
  // If not, `values` has the least peak that was reached. With that peak as the
  // limit, the same options find a choice that fits.
  bool fits = false;
  double lower_bound = 0;  // No choice that fits costs less.
  int64_t work = 0;
};

// The same problem and options always give the same result. Every variable has
// a value. Fails only with the error of `options.stop`.
absl::StatusOr<Result> Solve(Problem& problem, const Options& options);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_SOLVER_H_
