#include "core/solver/branching.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

// Two values of a variable that should end up apart.
struct Candidate {
  bool within_mixture = false;
  double footprint_gap = -1;
  int variable = 0;
  int value = 0;
  int rival = 0;

  bool operator<(const Candidate& other) const {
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

std::pair<Domains, Domains> SplitDomains(
    const Relaxation& relaxation, const Domains& domains,
    const std::vector<SamplePtr>& mixture) {
  const std::vector<Variable>& variables = relaxation.problem().variables;
  Candidate chosen;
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

bool VisitIfFew(const Relaxation& relaxation, const Domains& domains,
                int64_t most, absl::FunctionRef<void(const Values&)> visit) {
  std::vector<std::vector<int>> left;
  int64_t choices = 1;
  for (int i = 0; i < std::ssize(relaxation.problem().variables); ++i) {
    left.push_back(ValuesLeft(relaxation, domains, i));
    choices *= std::ssize(left.back());
    if (choices > most) return false;
  }
  Values values(left.size());
  for (int64_t choice = 0; choice < choices; ++choice) {
    int64_t digits = choice;
    for (size_t i = 0; i < left.size(); ++i) {
      values[i] = left[i][digits % std::ssize(left[i])];
      digits /= std::ssize(left[i]);
    }
    visit(values);
  }
  return true;
}

}  // namespace shardplan::solver
