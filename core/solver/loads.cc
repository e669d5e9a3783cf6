#include "core/solver/loads.h"

#include <algorithm>
#include <vector>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

double Lightest(absl::Span<const double> usage, const Domains& domains,
                size_t first) {
  double least = kForbidden;
  for (size_t value = 0; value < usage.size(); ++value) {
    if (domains[first + value]) least = std::min(least, usage[value]);
  }
  return least;
}

}  // namespace

bool DropOverloads(const Relaxation& relaxation, double limit,
                   Domains& domains) {
  if (limit == kForbidden) return true;
  const Problem& problem = relaxation.problem();
  const Domains before = domains;
  const auto for_each_load = [&](const auto& visit) {
    for (int i = 0; i < std::ssize(problem.variables); ++i) {
      const size_t first = relaxation.first_value(i);
      for (const Variable::Load& load : problem.variables[i].loads) {
        if (load.interval.begin >= load.interval.end) continue;
        const double lightest = Lightest(load.usage, before, first);
        if (lightest != kForbidden) visit(load, first, lightest);
      }
    }
  };

  std::vector<double> least(problem.moments + 1);
  for_each_load([&](const Variable::Load& load, size_t, double lightest) {
    least[load.interval.begin] += lightest;
    least[load.interval.end] -= lightest;
  });
  absl::c_partial_sum(least, least.begin());
  const auto peak =
      static_cast<int>(absl::c_max_element(least) - least.begin());
  if (least[peak] > limit) return false;

  for_each_load([&](const Variable::Load& load, size_t first, double lightest) {
    // Of the load's moments, the one nearest the peak is likely the fullest.
    const double room =
        limit -
        least[std::clamp(peak, load.interval.begin, load.interval.end - 1)];
    for (size_t value = 0; value < load.usage.size(); ++value) {
      if (load.usage[value] - lightest > room) domains[first + value] = false;
    }
  });
  return true;
}

}  // namespace shardplan::solver
