#include "core/solver/relaxation.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"

namespace shardplan::solver {
namespace {

// What a visit costs beyond its loops.
constexpr int kWorkPerCall = 50;
constexpr double kSteepFall = 8;
constexpr double kMostMomentum = 0.97;

}  // namespace

Relaxation::Relaxation(Problem& problem, Effort& effort)
    : problem_(problem), effort_(effort), first_value_({0}) {
  for (const Variable& variable : problem.variables) {
    first_value_.push_back(first_value_.back() + variable.costs.size());
  }
  costs_.resize(first_value_.back());
  FindEdges();

  size_t labels = 0;
  for (const Edge& edge : edges_) labels += port(edge).label_count;
  message_storage_.resize(labels);
  double* next = message_storage_.data();
  for (const auto& term : problem.terms) {
    first_port_.push_back(messages_.size());
    for (const Port& port : term->ports()) {
      messages_.push_back(next);
      next += port.label_count;
      by_label_.resize(std::max<size_t>(by_label_.size(), port.label_count));
    }
  }
  SetMultipliers(Multipliers());
}

void Relaxation::FindEdges() {
  first_edge_.resize(problem_.variables.size() + 1);
  for (const auto& term : problem_.terms) {
    for (const Port& port : term->ports()) ++first_edge_[port.variable + 1];
  }
  for (size_t variable = 1; variable < first_edge_.size(); ++variable) {
    is_leaf_.push_back(first_edge_[variable] == 1);
  }
  absl::c_partial_sum(first_edge_, first_edge_.begin());
  edges_.resize(first_edge_.back());

  std::vector<size_t> next_edge = first_edge_;
  for (int term = 0; term < std::ssize(problem_.terms); ++term) {
    const Term::Ports& ports = problem_.terms[term]->ports();
    const auto leaf = [&](const Port& port) { return is_leaf(port.variable); };
    // Some variable must count the term's cost.
    if (absl::c_all_of(ports, leaf)) is_leaf_[ports[0].variable] = false;
    for (int i = 0; i < std::ssize(ports); ++i) {
      Edge edge = {term, i};
      for (const Port& other : ports) {
        if (leaf(other)) continue;
        edge.has_earlier |= other.variable < ports[i].variable;
        edge.has_later |= other.variable > ports[i].variable;
      }
      edges_[next_edge[ports[i].variable]++] = edge;
    }
  }
}

void Relaxation::Restrict(const Domains& domains) {
  for (size_t i = 0; i < costs_.size(); ++i) {
    costs_[i] = domains[i] ? 0 : kForbidden;
  }
  absl::c_replace(message_storage_, kForbidden, 0.0);
  streak_ = 0;
  SetMultipliers(multipliers_);
}

void Relaxation::Restore(const Snapshot& snapshot) {
  absl::c_copy(snapshot.messages, message_storage_.begin());
  multipliers_ = snapshot.multipliers;
}

Domains Relaxation::domains() const {
  Domains domains(costs_.size());
  for (size_t i = 0; i < costs_.size(); ++i) {
    domains[i] = costs_[i] != kForbidden;
  }
  return domains;
}

void Relaxation::SetMultipliers(const Multipliers& multipliers) {
  // Messages made at far higher multipliers take longer to undo than to make
  // anew.
  if (multipliers.total() * kSteepFall < multipliers_.total()) {
    for (double& message : message_storage_) {
      if (message != kForbidden) message = 0;
    }
    streak_ = 0;
  }
  if (multipliers != multipliers_) streak_ /= 2;
  multipliers_ = multipliers;
  bound_ = -kForbidden;
  for (const auto& term : problem_.terms) term->SetMultipliers(multipliers_);
  for (int index = 0; index < std::ssize(problem_.variables); ++index) {
    const Variable& variable = problem_.variables[index];
    const auto costs = absl::MakeSpan(costs_).subspan(first_value_[index],
                                                      variable.costs.size());
    for (size_t value = 0; value < costs.size(); ++value) {
      if (costs[value] != kForbidden) costs[value] = variable.costs[value];
    }
    for (const auto& [weight, part] : variable.hinged) {
      const double more = weight->At(multipliers_) - weight->base;
      for (size_t value = 0; more != 0 && value < costs.size(); ++value) {
        costs[value] += more * part[value];
      }
    }
    for (const auto& [interval, usage] : variable.loads) {
      const double multiplier = multipliers_.Over(interval);
      for (size_t value = 0; value < costs.size(); ++value) {
        costs[value] += multiplier * usage[value];
      }
    }
    if (!is_leaf(index)) continue;
    const Edge& edge = edges(index)[0];
    std::fill_n(message(edge), port(edge).label_count, 0.0);
    costs_left_.assign(costs.begin(), costs.end());
    Distribute(edge, /*share=*/1);
  }
  effort_.Add(2 * std::ssize(costs_) + kWorkPerCall * std::ssize(edges_));
}

void Relaxation::CostsLeft(int variable, std::vector<double>& costs) const {
  const size_t size = problem_.variables[variable].costs.size();
  costs.assign(size, 0);
  for (const Edge& edge : edges(variable)) {
    const double* sent = messages(edge.term)[edge.port];
    const int* labels = port(edge).labels.data();
    for (size_t value = 0; value < size; ++value) {
      costs[value] += sent[labels[value]];
    }
  }
  const double* own = &costs_[first_value_[variable]];
  for (size_t value = 0; value < size; ++value) {
    costs[value] =
        costs[value] == kForbidden ? kForbidden : own[value] - costs[value];
  }
  effort_.Add(static_cast<int64_t>(size * (2 + edges(variable).size())));
}

double Relaxation::Collect(const Edge& edge) {
  effort_.Add(kWorkPerCall +
              problem_.terms[edge.term]->Minimize(
                  edge.port, messages(edge.term), by_label_.data(), scratch_));
  double* sent = message(edge);
  const int count = port(edge).label_count;
  double least = kForbidden;
  for (int label = 0; label < count; ++label) {
    if (sent[label] == kForbidden) by_label_[label] = kForbidden;
    least = std::min(least, by_label_[label]);
  }
  for (int label = 0; label < count; ++label) {
    sent[label] =
        by_label_[label] == kForbidden ? kForbidden : least - by_label_[label];
  }
  return least;
}

void Relaxation::Distribute(const Edge& edge, double share) {
  const auto& [variable, labels, count] = port(edge);
  std::fill_n(by_label_.begin(), count, kForbidden);
  for (size_t value = 0; value < labels.size(); ++value) {
    double& least = by_label_[labels[value]];
    least = std::min(least, costs_left_[value]);
  }
  double* sent = message(edge);
  for (int label = 0; label < count; ++label) {
    sent[label] += share * by_label_[label];
  }
  effort_.Add(std::ssize(labels) + count);
}

double Relaxation::Pass(bool forwards, double slack) {
  const auto count = static_cast<int>(problem_.variables.size());
  double bound = 0;
  for (int turn = 0; turn < count && !effort_.stopped(); ++turn) {
    const int variable = forwards ? turn : count - 1 - turn;
    if (is_leaf(variable)) continue;
    const auto ahead = [&](const Edge& edge) {
      return forwards ? edge.has_later : edge.has_earlier;
    };
    int edges_behind = 0;
    int edges_ahead = 0;
    for (const Edge& edge : edges(variable)) {
      const bool behind = forwards ? edge.has_earlier : edge.has_later;
      edges_behind += static_cast<int>(behind);
      edges_ahead += static_cast<int>(ahead(edge));
      if (!ahead(edge)) {
        bound += Collect(edge);
      } else if (behind) {
        Collect(edge);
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
    for (const Edge& edge : edges(variable)) {
      if (!ahead(edge)) continue;
      Distribute(edge, 1.0 / std::max(edges_behind, edges_ahead));
    }
  }
  return bound;
}

void Relaxation::Extrapolate() {
  const double momentum = std::min(streak_ / (streak_ + 2.0), kMostMomentum);
  earlier_.resize(message_storage_.size());
  for (size_t term = 0; term < problem_.terms.size(); ++term) {
    const Term::Ports& ports = problem_.terms[term]->ports();
    for (size_t i = 0; i < ports.size(); ++i) {
      if (is_leaf(ports[i].variable)) continue;
      double* const sent = messages_[first_port_[term] + i];
      double* const earlier = &earlier_[sent - message_storage_.data()];
      for (int label = 0; label < ports[i].label_count; ++label) {
        const double now = sent[label];
        if (momentum > 0 && now != kForbidden)
          sent[label] += momentum * (now - earlier[label]);
        earlier[label] = now;
      }
    }
  }
  effort_.Add(std::ssize(earlier_));
  if (momentum > 0) bound_ = -kForbidden;
}

double Relaxation::Sweep(double cutoff) {
  const double before = bound_;
  if (before >= cutoff) return before;
  Extrapolate();
  for (const bool forwards : {true, false}) {
    if (bound_ >= cutoff) break;
    // No pass lowers the bound, so a value that costs this much more than its
    // variable's best is past the cutoff.
    bound_ = Pass(forwards, /*slack=*/cutoff - bound_);
  }
  streak_ = bound_ > before ? streak_ + 1 : 0;
  return bound_;
}

}  // namespace shardplan::solver
