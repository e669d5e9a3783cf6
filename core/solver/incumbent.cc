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

// Divides ascending variables wherever they are far apart.
std::vector<absl::Span<const int>> Stretches(absl::Span<const int> variables) {
  std::vector<absl::Span<const int>> stretches;
  for (size_t first = 0, end = 1; first < variables.size(); ++end) {
    if (end < variables.size() && variables[end] <= variables[end - 1] + 2) {
      continue;
    }
    stretches.push_back(variables.subspan(first, end - first));
    first = end;
  }
  return stretches;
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

void Incumbent::SpliceInOrder(const Sample& dearer, const Sample& cheaper,
                              absl::Span<const int> variables) {
  // Whether more can be taken, or must be, to lower the peak.
  const auto takes_more = [&](int taken) {
    const SamplePtr sample =
        Try(Take(dearer.values, cheaper.values, variables.first(taken)));
    if (sample->peak <= objective_.limit) return true;
    if (sample->peak == kForbidden) return false;
    const std::vector<double>& usage = sample->outcome.usage;
    const auto at = absl::c_max_element(usage) - usage.begin();
    return dearer.outcome.usage[at] >
           std::max(objective_.limit, cheaper.outcome.usage[at]);
  };
  int most = 0;
  for (int too_many = static_cast<int>(variables.size());
       most + 1 < too_many;) {
    const int middle = (most + too_many) / 2;
    (takes_more(middle) ? most : too_many) = middle;
  }
  for (int taken = std::max(1, most - kSeamsTried);
       taken < most && !effort_.stopped(); ++taken) {
    takes_more(taken);
  }
}

void Incumbent::Splice(const Sample& dearer, const Sample& cheaper) {
  std::vector<int> variables = Differences(dearer.values, cheaper.values);
  SpliceInOrder(dearer, cheaper, variables);
  absl::c_reverse(variables);
  SpliceInOrder(dearer, cheaper, variables);
}

void Incumbent::Graft(const Sample& donor) {
  const std::vector<int> variables = Differences(best_->values, donor.values);
  int grafts = 0;
  for (const absl::Span<const int> stretch : Stretches(variables)) {
    if (++grafts > kMostGrafts || effort_.stopped()) break;
    Try(Take(best_->values, donor.values, stretch));
  }
}

}  // namespace shardplan::solver
