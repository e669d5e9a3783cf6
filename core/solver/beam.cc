#include "core/solver/beam.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/hash/hash.h"

namespace shardplan::solver {
namespace {

using Edge = Relaxation::Edge;

constexpr int kWorkPerLookup = 20;
constexpr int kWorkPerCandidate = 60;

int LastVariable(const Term& term) {
  int last = 0;
  for (const Port& port : term.ports()) last = std::max(last, port.variable);
  return last;
}

// Summed over a set of ports, this tells their labels from any others.
uint64_t Fingerprint(int term, int port, int label) {
  return absl::HashOf(absl::HashOf(term, port), label);
}

class Beam {
 public:
  Beam(const Relaxation& relaxation, int width, double cost_scale,
       Effort& effort, absl::Span<const Values* const> guides)
      : relaxation_(relaxation),
        problem_(relaxation.problem()),
        width_(width),
        magnitude_(4 * cost_scale),
        effort_(effort),
        guides_(guides) {
    AssignSlots();
  }

  BeamResult Run() && {
    const auto count = static_cast<int>(problem_.variables.size());
    for (variable_ = 0; variable_ < count; ++variable_) {
      if (effort_.stopped()) return {.values = Values(count)};
      RankValues();
      for (size_t i = 0; i < states_.size(); ++i) Expand(static_cast<int>(i));
      Advance();
    }
    BeamResult result = {Values(count), states_[0].excess,
                         std::min(states_[0].excess, least_dropped_)};
    for (int variable = count - 1, state = 0; variable >= 0; --variable) {
      const Choice& choice = history_[first_choice_[variable] + state];
      result.values[variable] = choice.value;
      state = choice.parent;
    }
    return result;
  }

 private:
  // A choice of all variables before the current one.
  struct State {
    double excess = 0;
    uint64_t fingerprint = 0;  // Of the labels that unfinished terms have.
    std::vector<int> values;   // By slot.
    uint32_t guides = 0;       // Those that go on from here, as bits.
  };
  struct Choice {
    int parent;
    int value;
  };
  struct Candidate {
    double excess;
    Choice choice;
    uint64_t fingerprint;
    uint32_t guides = 0;

    bool operator<(const Candidate& other) const {
      return std::tie(excess, choice.parent, choice.value) <
             std::tie(other.excess, other.choice.parent, other.choice.value);
    }
  };
  struct RankedValue {
    double excess;
    int value;
    auto operator<=>(const RankedValue&) const = default;
  };

  // Drops the digits that the total could not hold. They are noise, which would
  // break the same tie differently in each repeated part of a problem.
  double Rounded(double excess) const {
    return (excess + magnitude_) - magnitude_;
  }

  // A variable has a slot in each state until its terms are finished.
  void AssignSlots() {
    const auto count = static_cast<int>(problem_.variables.size());
    std::vector<absl::InlinedVector<int, 4>> freed_by(count);
    std::vector<int> free;
    int slots = 0;
    for (int variable = 0; variable < count; ++variable) {
      if (free.empty()) free.push_back(slots++);
      slot_.push_back(free.back());
      free.pop_back();
      int last = variable;
      for (const Edge& edge : relaxation_.edges(variable)) {
        last = std::max(last, LastVariable(*problem_.terms[edge.term]));
      }
      freed_by[last].push_back(slot_.back());
      absl::c_copy(freed_by[variable], std::back_inserter(free));
    }
    states_ = {
        {.values = std::vector<int>(slots),
         .guides = static_cast<uint32_t>((uint64_t{1} << guides_.size()) - 1)}};
  }

  // Finds what each value adds in any state, and which terms may add more.
  void RankValues() {
    relaxation_.CostsLeft(variable_, costs_);
    const double least = *absl::c_min_element(costs_);
    ranked_.clear();
    for (int value = 0; value < std::ssize(costs_); ++value) {
      if (costs_[value] == kForbidden) continue;
      costs_[value] = Rounded(costs_[value] - least);
      ranked_.push_back({costs_[value], value});
    }
    absl::c_sort(ranked_);
    effort_.Add(kWorkPerLookup * std::ssize(ranked_));

    started_.clear();
    unfinished_.clear();
    for (const Edge& edge : relaxation_.edges(variable_)) {
      const Term& term = *problem_.terms[edge.term];
      const bool first = absl::c_none_of(term.ports(), [&](const Port& port) {
        return port.variable < variable_;
      });
      // The sweep left each term level towards its first variable.
      if (!first || relaxation_.is_leaf(variable_)) started_.push_back(edge);
      if (LastVariable(term) > variable_) unfinished_.push_back(edge);
    }
    marginals_.clear();
    marginal_at_.clear();
    threshold_ = kForbidden;
  }

  int LabelIn(const State& state, const Port& port) const {
    return port.labels[state.values[slot_[port.variable]]];
  }

  // Appends to `marginals_` what each label adds to the term's least cost,
  // given the labels that it has in `state`.
  void AddMarginal(const State& state, const Edge& edge) {
    const Term& term = *problem_.terms[edge.term];
    const Term::Messages open = relaxation_.messages(edge.term);
    absl::InlinedVector<const double*, 8> messages(open.begin(), open.end());
    fixed_.resize(std::max(fixed_.size(), messages.size()));
    for (size_t i = 0; i < messages.size(); ++i) {
      const Port& port = term.ports()[i];
      if (port.variable >= variable_) continue;
      fixed_[i].assign(port.label_count, kForbidden);
      fixed_[i][LabelIn(state, port)] = 0;
      messages[i] = fixed_[i].data();
    }
    const int count = term.ports()[edge.port].label_count;
    marginals_.resize(marginals_.size() + count);
    const auto marginal = absl::MakeSpan(marginals_).last(count);
    effort_.Add(kWorkPerCandidate + 4 * count +
                term.Minimize(edge.port, messages, marginal.data(), scratch_));
    for (int i = 0; i < count; ++i) marginal[i] += open[edge.port][i];
    const double least = *absl::c_min_element(marginal);
    if (least == kForbidden) return;
    for (double& cost : marginal) cost -= least;
  }

  void Expand(int parent) {
    const State& state = states_[parent];
    if (state.excess >= threshold_ && state.guides == 0)
      return Drop(state.excess);
    uint64_t kept = state.fingerprint;
    absl::InlinedVector<std::pair<const int*, size_t>, 8> additions;
    for (const Edge& edge : started_) {
      const Term& term = *problem_.terms[edge.term];
      uint64_t labels = 0;
      for (int i = 0; i < std::ssize(term.ports()); ++i) {
        const Port& port = term.ports()[i];
        if (port.variable >= variable_) continue;
        labels += Fingerprint(edge.term, i, LabelIn(state, port));
      }
      if (LastVariable(term) == variable_) kept -= labels;
      const auto [entry, is_new] =
          marginal_at_.try_emplace(labels, marginals_.size());
      if (is_new) AddMarginal(state, edge);
      additions.push_back(
          {relaxation_.port(edge).labels.data(), entry->second});
    }

    int64_t work = kWorkPerLookup * std::ssize(started_);
    const auto excess_of = [&](const RankedValue& ranked) {
      double excess = state.excess + ranked.excess;
      for (const auto& [labels, first] : additions) {
        excess += marginals_[first + labels[ranked.value]];
      }
      work += 2 + std::ssize(additions);
      return Rounded(excess);
    };
    for (uint32_t bits = state.guides; bits != 0; bits &= bits - 1) {
      const int guide = std::countr_zero(bits);
      const int value = (*guides_[guide])[variable_];
      RankedValue next = {excess_of({costs_[value], value}), value};
      // Where it is not allowed, it makes the cheapest detour.
      if (next.excess == kForbidden) {
        for (const RankedValue& other : ranked_) {
          next = std::min(next, {excess_of(other), other.value});
        }
      }
      if (next.excess == kForbidden) continue;
      Propose({next.excess, {parent, next.value}, kept, 1U << guide});
      work += kWorkPerCandidate;
    }
    for (const RankedValue& ranked : ranked_) {
      if (state.excess + ranked.excess >= threshold_) {
        Drop(state.excess + ranked.excess);
        break;
      }
      const double excess = excess_of(ranked);
      if (excess >= threshold_) {
        Drop(excess);
        continue;
      }
      Propose({excess, {parent, ranked.value}, kept});
      work += kWorkPerCandidate;
    }
    effort_.Add(work);
  }

  void Propose(Candidate candidate) {
    for (const Edge& edge : unfinished_) {
      candidate.fingerprint +=
          Fingerprint(edge.term, edge.port,
                      relaxation_.port(edge).labels[candidate.choice.value]);
    }
    const auto [entry, is_new] =
        candidate_at_.try_emplace(candidate.fingerprint, candidates_.size());
    if (!is_new) {
      Candidate& rival = candidates_[entry->second];
      rival.guides = candidate.guides |= rival.guides;
      rival = std::min(rival, candidate);
      return;
    }
    candidates_.push_back(candidate);
    if (candidates_.size() <= 2 * width_ + guides_.size()) return;
    Narrow();
    for (size_t i = 0; i < candidates_.size(); ++i) {
      candidate_at_[candidates_[i].fingerprint] = i;
    }
  }

  void Drop(double excess) {
    least_dropped_ = std::min(least_dropped_, excess);
  }

  void Narrow() {
    candidate_at_.clear();
    if (candidates_.size() <= width_) return;
    absl::c_nth_element(candidates_, candidates_.begin() + width_);
    threshold_ = std::min(threshold_, candidates_[width_].excess);
    Drop(threshold_);
    candidates_.erase(
        std::remove_if(candidates_.begin() + width_, candidates_.end(),
                       [](const Candidate& next) { return next.guides == 0; }),
        candidates_.end());
  }

  void Advance() {
    Narrow();
    absl::c_sort(candidates_);
    // At a dead end, carry on so that there is some choice to return.
    if (candidates_.empty()) {
      candidates_.push_back(
          {kForbidden, {0, ranked_.empty() ? 0 : ranked_[0].value}});
    }
    children_.assign(states_.size(), 0);
    for (const Candidate& next : candidates_) ++children_[next.choice.parent];
    first_choice_.push_back(history_.size());
    next_states_.resize(candidates_.size());
    for (size_t i = 0; i < candidates_.size(); ++i) {
      const auto& [excess, choice, fingerprint, guides] = candidates_[i];
      State& next = next_states_[i];
      std::vector<int>& inherited = states_[choice.parent].values;
      if (--children_[choice.parent] == 0) {
        next.values.swap(inherited);
      } else {
        next.values = inherited;
        effort_.Add(std::ssize(inherited) / 4);
      }
      next.excess = excess;
      next.guides = guides;
      next.fingerprint = fingerprint;
      next.values[slot_[variable_]] = choice.value;
      history_.push_back(choice);
    }
    effort_.Add(kWorkPerCandidate * std::ssize(candidates_));
    states_.swap(next_states_);
    candidates_.clear();
  }

  const Relaxation& relaxation_;
  const Problem& problem_;
  const size_t width_;
  const double magnitude_;
  Effort& effort_;
  const absl::Span<const Values* const> guides_;
  std::vector<int> slot_;  // By variable.

  int variable_ = 0;
  std::vector<State> states_;  // Cheapest first.
  std::vector<Choice> history_;
  std::vector<size_t> first_choice_;  // By variable, into `history_`.
  double least_dropped_ = kForbidden;

  // Of the current variable.
  std::vector<RankedValue> ranked_;
  std::vector<Edge> started_;
  std::vector<Edge> unfinished_;
  std::vector<double> marginals_;
  absl::flat_hash_map<uint64_t, size_t> marginal_at_;
  std::vector<Candidate> candidates_;
  absl::flat_hash_map<uint64_t, size_t> candidate_at_;
  double threshold_ = kForbidden;  // Enough candidates are no worse than this.

  std::vector<State> next_states_;
  std::vector<int> children_;
  std::vector<double> costs_;
  std::vector<std::vector<double>> fixed_;
  std::vector<double> scratch_;
};

}  // namespace

BeamResult BeamSearch(const Relaxation& relaxation, int width,
                      double cost_scale, Effort& effort,
                      absl::Span<const Values* const> guides) {
  return Beam(relaxation, width, cost_scale, effort, guides).Run();
}

}  // namespace shardplan::solver
