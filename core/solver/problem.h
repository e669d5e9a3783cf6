// A choice of one value per variable at the least total cost, with usage under
// a limit at every moment. The solver knows nothing of what the values mean.
#ifndef SHARDPLAN_CORE_SOLVER_PROBLEM_H_
#define SHARDPLAN_CORE_SOLVER_PROBLEM_H_

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace shardplan::solver {

// The cost of what is not allowed. No cost or usage is negative.
inline constexpr double kForbidden = std::numeric_limits<double>::infinity();

// The share by which sums of doubles may disagree.
inline constexpr double kRounding = 1e-10;

// The highest of the costs that is not forbidden, or 0.
inline double MaxAllowed(absl::Span<const double> costs) {
  double highest = 0;
  for (const double cost : costs) {
    if (cost != kForbidden && cost > highest) highest = cost;
  }
  return highest;
}

// The moments from `begin` up to, but not including, `end`.
struct Interval {
  int begin;
  int end;
};

// A *hinge* is a part of the cost that is max(0, excess), for an excess that is
// a sum over the variables and terms. It is at least any price from 0 to 1
// times the excess. The solver stays a little below 1, where costs could
// vanish.
inline constexpr double kMostHingePrice = 0.995;

// Lagrange multipliers: what one unit of usage is charged at each moment, and
// each hinge's price.
class Multipliers {
 public:
  Multipliers() = default;  // Nothing is charged.
  explicit Multipliers(absl::Span<const double> per_moment,
                       std::vector<double> per_hinge = {})
      : before_(per_moment.size() + 1), per_hinge_(std::move(per_hinge)) {
    std::partial_sum(per_moment.begin(), per_moment.end(), &before_[1]);
  }

  double OfHinge(size_t hinge) const {
    return hinge < per_hinge_.size() ? per_hinge_[hinge] : 0;
  }
  double Over(Interval interval) const {
    if (before_.empty() || interval.end <= interval.begin) return 0;
    return before_[interval.end] - before_[interval.begin];
  }
  double total() const { return before_.empty() ? 0 : before_.back(); }
  bool operator==(const Multipliers&) const = default;

 private:
  std::vector<double> before_;  // The sum over all earlier moments.
  std::vector<double> per_hinge_;
};

// What a cost counts for, if it is also a part of some hinges' excesses. It is
// positive at any of their prices.
struct Weight {
  struct Slope {
    int hinge;
    double excess;
  };
  double base = 1;
  absl::InlinedVector<Slope, 2> slopes;

  double At(const Multipliers& multipliers) const {
    double weight = base;
    for (const auto [hinge, excess] : slopes) {
      weight += excess * multipliers.OfHinge(hinge);
    }
    return weight;
  }
};

// Its tables are indexed by value, and borrowed, so that variables share them.
struct Variable {
  struct Load {
    Interval interval;
    absl::Span<const double> usage;
  };

  // One that is in `costs` at its base weight.
  struct Part {
    const Weight* weight;
    absl::Span<const double> costs;
  };
  absl::Span<const double> costs;
  std::vector<Part> hinged;
  absl::InlinedVector<Load, 2> loads;
  // Roughly how much usage each value brings about, in terms too. The search
  // first splits the variables where this differs most. May be empty.
  absl::Span<const double> footprints;
};

// How a term sees a variable: values with one label are alike to it.
struct Port {
  int variable;
  absl::Span<const int> labels;  // By value.
  int label_count;
};

// A cost, and perhaps usage, that depends on several distinct variables.
class Term {
 public:
  using Ports = absl::InlinedVector<Port, 2>;
  // Per port, a cost to add for each of its labels.
  using Messages = absl::Span<const double* const>;

  explicit Term(Ports ports) : ports_(std::move(ports)) {}
  virtual ~Term() = default;

  const Ports& ports() const { return ports_; }
  // For those who order the variables last. `positions` is by old number.
  void Renumber(absl::Span<const int> positions) {
    for (Port& port : ports_) port.variable = positions[port.variable];
  }

  // From now on the term's cost includes its usage at these multipliers.
  virtual void SetMultipliers(const Multipliers& /*multipliers*/) {}

  // For each label of port `target`, sets `least` to the least sum of the
  // term's cost and the other ports' messages. It may skip the labels that the
  // target's own message forbids. Returns about how many additions that took.
  virtual int64_t Minimize(int target, Messages messages, double* least,
                           std::vector<double>& scratch) const = 0;

 private:
  Ports ports_;
};

using Values = std::vector<int>;  // By variable.

struct Outcome {
  double cost = 0;
  std::vector<double> usage;  // By moment.
  // What the hinges add to the cost, which is at least the sum of the positive
  // excesses. It may be more, if a hinge stands for several.
  double surcharge = 0;
  std::vector<double> excesses;  // By hinge.
};

struct Problem {
  // The search is quickest if each term's variables are close in this order.
  std::vector<Variable> variables;
  std::vector<std::unique_ptr<Term>> terms;
  int moments = 0;
  int hinges = 0;
  double usage_limit = kForbidden;
  // No allowed choice costs more. It sets the scale for trading cost for usage.
  double most_cost = 0;
  // What a choice really comes to. Variables and terms guide the search and
  // bound it, so they may state less cost or usage than this. They state more
  // only of a choice that has an equal twin of which they do not.
  std::function<Outcome(const Values&)> evaluate;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_PROBLEM_H_
