#include "core/solver/split.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

// Two values of a variable that should end up apart.
struct Dispute {
  bool within_mixture = false;
  double footprint_gap = -1;
  int variable = 0;
  int value = 0;
  int rival = 0;

  bool operator<(const Dispute& other) const {
    return std::tie(within_mixture, footprint_gap) <
           std::tie(other.within_mixture, other.footprint_gap);
  }
};

double Footprint(const Variable& variable, int value) {
  return variable.footprints.empty() ? 0 : variable.footprints[value];
}

std::vector<int> ValuesLeft(const Relaxation& relaxation,
                            const Domains& domains, int variable) {
  std::vector<int> values;
  const size_t first = relaxation.first_value(variable);
  for (size_t i = first; i < relaxation.first_value(variable + 1); ++i) {
    if (domains[i]) values.push_back(static_cast<int>(i - first));
  }
  return values;
}

}  // namespace

std::optional<std::pair<Domains, Domains>> SplitDomains(
    const Relaxation& relaxation, const Domains& domains,
    const std::vector<SamplePtr>& mixture) {
  const std::vector<Variable>& variables = relaxation.problem().variables;
  Dispute chosen;
  for (int i = 0; i < std::ssize(variables); ++i) {
    const std::vector<int> left = ValuesLeft(relaxation, domains, i);
    if (left.size() < 2) continue;
    std::vector<int> mixed;
    for (const SamplePtr& sample : mixture) {
      const int value = sample->values[i];
      if (absl::c_binary_search(left, value)) mixed.push_back(value);
    }
    const int value = mixed.empty() ? left[0] : mixed[0];
    for (const int rival : left) {
      if (rival == value) continue;
      const double gap = std::abs(Footprint(variables[i], value) -
                                  Footprint(variables[i], rival));
      chosen = std::max(
          chosen, {absl::c_linear_search(mixed, rival), gap, i, value, rival});
    }
  }
  if (chosen.footprint_gap < 0) return std::nullopt;

  // Each value goes with the nearer footprint, or else with the rival.
  const Variable& variable = variables[chosen.variable];
  std::pair<Domains, Domains> halves = {domains, domains};
  for (const int value : ValuesLeft(relaxation, domains, chosen.variable)) {
    const auto distance = [&](int other) {
      return std::abs(Footprint(variable, value) - Footprint(variable, other));
    };
    const bool first = value == chosen.value ||
                       distance(chosen.value) < distance(chosen.rival);
    Domains& other_half = first ? halves.second : halves.first;
    other_half[relaxation.first_value(chosen.variable) + value] = false;
  }
  return halves;
}

Values FirstValues(const Relaxation& relaxation, const Domains& domains) {
  Values values(relaxation.problem().variables.size());
  for (int i = 0; i < std::ssize(values); ++i) {
    const std::vector<int> left = ValuesLeft(relaxation, domains, i);
    if (!left.empty()) values[i] = left[0];
  }
  return values;
}

}  // namespace shardplan::solver
