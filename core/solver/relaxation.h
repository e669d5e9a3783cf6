// Bounds a problem from below, with usage priced instead of limited.
//
// Each variable sends each of its terms a message, a cost per label, and takes
// the same off its own costs, so that no choice's total changes. The least
// costs of all variables and terms, each on its own, then add up to a bound.
// Sweeps move the messages to raise it, by sequential reweighted message
// passing (Kolmogorov, 2015).
//
// On long problems, sweep after sweep moves the messages a little in the same
// direction. So each sweep first carries them on by a share of the last move,
// as in Nesterov's method. That share grows while the bound rises, and starts
// from 0 again when it falls. Any messages give a true bound.
#ifndef SHARDPLAN_CORE_SOLVER_RELAXATION_H_
#define SHARDPLAN_CORE_SOLVER_RELAXATION_H_

#include <cstddef>
#include <vector>

#include "absl/types/span.h"
#include "core/solver/effort.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

// Which values are still considered, flat over all variables.
using Domains = std::vector<bool>;

class Relaxation {
 public:
  // A port, as its variable sees it.
  struct Edge {
    int term;
    int port;
    // Whether sweeps visit other variables of the term before and after this.
    bool has_earlier = false;
    bool has_later = false;
  };

  // Borrows both, and reprices the problem's terms.
  Relaxation(Problem& problem, Effort& effort);

  // These two keep the messages as a start for the next sweep, where that
  // helps.
  void Restrict(const Domains& domains);
  void SetMultipliers(const Multipliers& multipliers);

  // The messages and their multipliers, as a start for any part of the domains.
  struct Snapshot {
    std::vector<double> messages;
    Multipliers multipliers;
  };
  size_t snapshot_size() const { return message_storage_.size(); }
  Snapshot Save() const { return {message_storage_, multipliers_}; }
  void Restore(const Snapshot& snapshot);  // SetMultipliers must follow.

  // Passes forwards and backwards, and returns the bound: no choice within the
  // domains that costs less than `cutoff` costs less than this. Drops values
  // that no such choice has. The bound may be below the last sweep's.
  double Sweep(double cutoff);

  const Problem& problem() const { return problem_; }

  Domains domains() const;
  // Where the variable's values start in Domains.
  size_t first_value(int variable) const { return first_value_[variable]; }
  absl::Span<const Edge> edges(int variable) const {
    return absl::MakeConstSpan(edges_).subspan(
        first_edge_[variable],
        first_edge_[variable + 1] - first_edge_[variable]);
  }
  const Port& port(const Edge& edge) const {
    return problem_.terms[edge.term]->ports()[edge.port];
  }
  Term::Messages messages(int term) const {
    return {&messages_[first_port_[term]],
            problem_.terms[term]->ports().size()};
  }
  // A variable with one term sends it all that it has, so sweeps skip it.
  bool is_leaf(int variable) const { return is_leaf_[variable]; }

  // Sets `costs` to what the variable's values cost after its messages.
  void CostsLeft(int variable, std::vector<double>& costs) const;

 private:
  void FindEdges();
  // Carries the messages on in the direction that the last sweep moved them.
  void Extrapolate();
  double* message(const Edge& edge) {
    return messages_[first_port_[edge.term] + edge.port];
  }
  double Pass(bool forwards, double slack);
  // Takes what the term knows of each label, and returns its least cost.
  double Collect(const Edge& edge);
  // Adds to the message a share of each label's least cost in `costs_left_`.
  void Distribute(const Edge& edge, double share);

  Problem& problem_;
  Effort& effort_;
  std::vector<size_t> first_value_;  // By variable, and one more.
  std::vector<size_t> first_edge_;   // Likewise.
  std::vector<size_t> first_port_;   // By term.
  std::vector<Edge> edges_;
  std::vector<bool> is_leaf_;
  std::vector<double> costs_;  // With usage priced. Forbidden if dropped.
  Multipliers multipliers_;
  std::vector<double> message_storage_;
  std::vector<double*> messages_;  // By port.
  double bound_ = -kForbidden;     // Of the last pass at these multipliers.
  // The messages before the last sweep, and the sweeps in a row that have
  // raised the bound.
  std::vector<double> earlier_;
  int streak_ = 0;

  std::vector<double> costs_left_;
  std::vector<double> by_label_;
  std::vector<double> scratch_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_RELAXATION_H_
