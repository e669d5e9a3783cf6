#include "core/solver/incumbent.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

constexpr int kWorkPerEvaluatedTerm = 60;
// Where parts meet costs extra, so this many places near the limit are tried.
constexpr int kSeamsTried = 24;
constexpr int kMostGrafts = 64;

std::vector<int> Differences(const Values& a, const Values& b) {
  std::vector<int> variables;
  for (int i = 0; i < std::ssize(a); ++i) {
    if (a[i] != b[i]) variables.push_back(i);
  }
  return variables;
}

Values Take(Values values, const Values& donor,
            absl::Span<const int> variables) {
  for (const int variable : variables) values[variable] = donor[variable];
  return values;
}

}  // namespace

int64_t Incumbent::work_per_try() const {
  return kWorkPerEvaluatedTerm *
         (1 + std::ssize(problem_.terms) + std::ssize(problem_.variables));
}

SamplePtr Incumbent::Try(Values values) {
  Sample sample = {.outcome = problem_.evaluate(values)};
  sample.values = std::move(values);
  for (const double usage : sample.outcome.usage) {
    sample.peak = std::max(sample.peak, usage);
  }
  if (sample.outcome.cost == kForbidden) sample.peak = kForbidden;
  effort_.Add(work_per_try());
  auto shared = std::make_shared<const Sample>(std::move(sample));
  if (!best_ || std::pair(objective_.Value(*shared), shared->peak) <
                    std::pair(value(), best_->peak)) {
    best_ = shared;
  }
  return shared;
}

void Incumbent::Splice(const Sample& fitting, const Sample& cheaper) {
  std::vector<int> variables = Differences(fitting.values, cheaper.values);
  for (int end = 0; end < 2; ++end, absl::c_reverse(variables)) {
    const auto fits = [&](int taken) {
      const auto part = absl::MakeConstSpan(variables).first(taken);
      return Try(Take(fitting.values, cheaper.values, part))->peak <=
             objective_.limit;
    };
    int most = 0;
    for (int too_many = static_cast<int>(variables.size());
         most + 1 < too_many;) {
      const int middle = (most + too_many) / 2;
      (fits(middle) ? most : too_many) = middle;
    }
    for (int taken = std::max(1, most - kSeamsTried);
         taken < most && !effort_.stopped(); ++taken) {
      fits(taken);
    }
  }
}

void Incumbent::Graft(const Sample& donor) {
  const std::vector<int> variables = Differences(best_->values, donor.values);
  int grafts = 0;
  for (size_t first = 0, end = 0;
       first < variables.size() && grafts < kMostGrafts && !effort_.stopped();
       first = end, ++grafts) {
    for (++end; end < variables.size(); ++end) {
      if (variables[end] > variables[end - 1] + 2) break;
    }
    Try(Take(best_->values, donor.values,
             absl::MakeConstSpan(variables).subspan(first, end - first)));
  }
}

}  // namespace shardplan::solver
