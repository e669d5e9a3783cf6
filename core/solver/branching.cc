#include "core/solver/branching.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

// A hub has at least this share of the variables as neighbours, and this many.
constexpr double kHubShare = 0.1;
constexpr int kLeastHubNeighbours = 32;

// Two values of a variable that should end up apart.
struct Candidate {
  size_t hub_terms = 0;  // Only of a hub.
  bool within_mixture = false;
  double sway = -1;  // The usage that it and its neighbours differ by.
  double footprint_gap = 0;
  int neighbours = 0;
  int variable = 0;
  int value = 0;
  int rival = 0;

  auto rank() const {
    return std::tie(hub_terms, within_mixture, sway, footprint_gap, neighbours);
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

// By variable: how much the footprints differ within the mixture.
std::vector<double> Spreads(const std::vector<Variable>& variables,
                            const std::vector<SamplePtr>& mixture) {
  std::vector<double> spreads(variables.size());
  for (const SamplePtr& sample : mixture) {
    for (size_t i = 0; i < variables.size(); ++i) {
      spreads[i] = std::max(
          spreads[i], std::abs(Footprint(variables[i], sample->values[i]) -
                               Footprint(variables[i], mixture[0]->values[i])));
    }
  }
  return spreads;
}

}  // namespace

Split SplitDomains(const Relaxation& relaxation, const Domains& domains,
                   const std::vector<SamplePtr>& mixture) {
  const Problem& problem = relaxation.problem();
  const std::vector<Variable>& variables = problem.variables;
  const std::vector<double> spreads = Spreads(variables, mixture);
  const double hub_size = std::max<double>(
      kLeastHubNeighbours, kHubShare * static_cast<double>(variables.size()));
  Candidate chosen;
  for (int i = 0; i < std::ssize(variables); ++i) {
    const std::vector<int> left = ValuesLeft(relaxation, domains, i);
    if (left.size() < 2) continue;
    std::vector<int> mixed;
    for (const SamplePtr& sample : mixture) {
      const int value = sample->values[i];
      if (absl::c_binary_search(left, value)) mixed.push_back(value);
    }
    Candidate candidate = {.sway = spreads[i],
                           .variable = i,
                           .value = mixed.empty() ? left[0] : mixed[0]};
    for (const Relaxation::Edge& edge : relaxation.edges(i)) {
      double widest = 0;
      for (const Port& port : problem.terms[edge.term]->ports()) {
        if (port.variable == i) continue;
        ++candidate.neighbours;
        widest = std::max(widest, spreads[port.variable]);
      }
      candidate.sway += widest;
    }
    if (candidate.neighbours >= hub_size) {
      candidate.hub_terms = relaxation.edges(i).size();
      candidate.sway = 0;
    }
    for (const int rival : left) {
      if (rival == candidate.value) continue;
      candidate.rival = rival;
      candidate.within_mixture = absl::c_linear_search(mixed, rival);
      candidate.footprint_gap =
          std::abs(Footprint(variables[i], candidate.value) -
                   Footprint(variables[i], rival));
      if (chosen.rank() < candidate.rank()) chosen = candidate;
    }
  }

  // Each value goes with the nearer footprint, or else with the rival.
  const Variable& variable = variables[chosen.variable];
  Split halves = {chosen.variable, domains, domains};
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
