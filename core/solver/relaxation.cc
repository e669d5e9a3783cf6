#include "core/solver/relaxation.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

// What a visit costs beyond its loops.
constexpr int kWorkPerCall = 50;
constexpr double kSteepFall = 8;

}  // namespace

Relaxation::Relaxation(Problem& problem, Effort& effort)
    : problem_(problem), effort_(effort), first_value_({0}) {
  for (const Variable& variable : problem.variables) {
    first_value_.push_back(first_value_.back() + variable.costs.size());
  }
  costs_.resize(first_value_.back());
  FindLinks();

  size_t labels = 0;
  for (const Link& link : links_) labels += port(link).label_count;
  offer_storage_.resize(labels);
  double* next = offer_storage_.data();
  for (const auto& term : problem.terms) {
    first_port_.push_back(offers_.size());
    for (const Port& port : term->ports()) {
      offers_.push_back(next);
      next += port.label_count;
      by_label_.resize(std::max<size_t>(by_label_.size(), port.label_count));
    }
  }
  Reprice(Prices());
}

void Relaxation::FindLinks() {
  first_link_.resize(problem_.variables.size() + 1);
  for (const auto& term : problem_.terms) {
    for (const Port& port : term->ports()) ++first_link_[port.variable + 1];
  }
  for (size_t variable = 1; variable < first_link_.size(); ++variable) {
    is_leaf_.push_back(first_link_[variable] == 1);
  }
  absl::c_partial_sum(first_link_, first_link_.begin());
  links_.resize(first_link_.back());

  std::vector<size_t> next_link = first_link_;
  for (int term = 0; term < std::ssize(problem_.terms); ++term) {
    const Term::Ports& ports = problem_.terms[term]->ports();
    const auto leaf = [&](const Port& port) { return is_leaf(port.variable); };
    // Some variable must count the term's cost.
    if (absl::c_all_of(ports, leaf)) is_leaf_[ports[0].variable] = false;
    for (int i = 0; i < std::ssize(ports); ++i) {
      Link link = {term, i};
      for (const Port& other : ports) {
        if (leaf(other)) continue;
        link.has_earlier |= other.variable < ports[i].variable;
        link.has_later |= other.variable > ports[i].variable;
      }
      links_[next_link[ports[i].variable]++] = link;
    }
  }
}

void Relaxation::Restrict(const Domains& domains) {
  for (size_t i = 0; i < costs_.size(); ++i) {
    costs_[i] = domains[i] ? 0 : kForbidden;
  }
  absl::c_replace(offer_storage_, kForbidden, 0.0);
  Reprice(prices_);
}

Domains Relaxation::domains() const {
  Domains domains(costs_.size());
  for (size_t i = 0; i < costs_.size(); ++i) {
    domains[i] = costs_[i] != kForbidden;
  }
  return domains;
}

void Relaxation::Reprice(const Prices& prices) {
  // Offers made at far higher prices take longer to undo than to make anew.
  if (prices.total() * kSteepFall < prices_.total()) {
    for (double& offer : offer_storage_) {
      if (offer != kForbidden) offer = 0;
    }
  }
  prices_ = prices;
  bound_ = -kForbidden;
  for (const auto& term : problem_.terms) term->Reprice(prices_);
  for (int index = 0; index < std::ssize(problem_.variables); ++index) {
    const Variable& variable = problem_.variables[index];
    const auto costs = absl::MakeSpan(costs_).subspan(first_value_[index],
                                                      variable.costs.size());
    for (size_t value = 0; value < costs.size(); ++value) {
      if (costs[value] != kForbidden) costs[value] = variable.costs[value];
    }
    for (const auto& [interval, usage] : variable.loads) {
      const double price = prices_.Over(interval);
      for (size_t value = 0; value < costs.size(); ++value) {
        costs[value] += price * usage[value];
      }
    }
    if (!is_leaf(index)) continue;
    const Link& link = links(index)[0];
    std::fill_n(offer(link), port(link).label_count, 0.0);
    costs_left_.assign(costs.begin(), costs.end());
    Distribute(link, /*share=*/1);
  }
  effort_.Add(2 * std::ssize(costs_) + kWorkPerCall * std::ssize(links_));
}

void Relaxation::CostsLeft(int variable, std::vector<double>& costs) const {
  const size_t size = problem_.variables[variable].costs.size();
  costs.assign(size, 0);
  for (const Link& link : links(variable)) {
    const double* offered = offers(link.term)[link.port];
    const int* labels = port(link).labels.data();
    for (size_t value = 0; value < size; ++value) {
      costs[value] += offered[labels[value]];
    }
  }
  const double* own = &costs_[first_value_[variable]];
  for (size_t value = 0; value < size; ++value) {
    costs[value] =
        costs[value] == kForbidden ? kForbidden : own[value] - costs[value];
  }
  effort_.Add(static_cast<int64_t>(size * (2 + links(variable).size())));
}

double Relaxation::Collect(const Link& link) {
  effort_.Add(kWorkPerCall +
              problem_.terms[link.term]->Minimize(link.port, offers(link.term),
                                                  by_label_.data(), scratch_));
  double* offered = offer(link);
  const int count = port(link).label_count;
  double least = kForbidden;
  for (int label = 0; label < count; ++label) {
    if (offered[label] == kForbidden) by_label_[label] = kForbidden;
    least = std::min(least, by_label_[label]);
  }
  for (int label = 0; label < count; ++label) {
    offered[label] =
        by_label_[label] == kForbidden ? kForbidden : least - by_label_[label];
  }
  return least;
}

void Relaxation::Distribute(const Link& link, double share) {
  const auto& [variable, labels, count] = port(link);
  std::fill_n(by_label_.begin(), count, kForbidden);
  for (size_t value = 0; value < labels.size(); ++value) {
    double& least = by_label_[labels[value]];
    least = std::min(least, costs_left_[value]);
  }
  double* offered = offer(link);
  for (int label = 0; label < count; ++label) {
    offered[label] += share * by_label_[label];
  }
  effort_.Add(std::ssize(labels) + count);
}

double Relaxation::Pass(bool forwards, double slack) {
  const auto count = static_cast<int>(problem_.variables.size());
  double bound = 0;
  for (int step = 0; step < count && !effort_.stopped(); ++step) {
    const int variable = forwards ? step : count - 1 - step;
    if (is_leaf(variable)) continue;
    const auto ahead = [&](const Link& link) {
      return forwards ? link.has_later : link.has_earlier;
    };
    int links_behind = 0;
    int links_ahead = 0;
    for (const Link& link : links(variable)) {
      const bool behind = forwards ? link.has_earlier : link.has_later;
      links_behind += static_cast<int>(behind);
      links_ahead += static_cast<int>(ahead(link));
      if (!ahead(link)) {
        bound += Collect(link);
      } else if (behind) {
        Collect(link);
      }
    }

    CostsLeft(variable, costs_left_);
    const double least = *absl::c_min_element(costs_left_);
    if (least == kForbidden) return kForbidden;
    bound += least;
    for (size_t value = 0; value < costs_left_.size(); ++value) {
      costs_left_[value] -= least;
      if (costs_left_[value] < slack) continue;
      costs_left_[value] = kForbidden;
      costs_[first_value_[variable] + value] = kForbidden;
    }
    for (const Link& link : links(variable)) {
      if (!ahead(link)) continue;
      Distribute(link, 1.0 / std::max(links_behind, links_ahead));
    }
  }
  return bound;
}

double Relaxation::Sweep(double cutoff) {
  for (const bool forwards : {true, false}) {
    if (bound_ >= cutoff) break;
    // No pass lowers the bound, so a value that costs this much more than its
    // variable's best is past the cutoff.
    bound_ = Pass(forwards, /*slack=*/cutoff - bound_);
  }
  return bound_;
}

}  // namespace shardplan::solver
