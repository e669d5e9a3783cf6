// Finds the Lagrange multipliers that give the best bound, by cutting planes.
//
// For any multipliers w >= 0, with one for each moment t, no choice x that fits
// costs less than
//
//   L(w) = min over x of  cost(x) + sum over t of w[t] * (usage(x, t) - limit)
//
// Each *sample* x that has been evaluated is a plane above L. A linear program
// finds the highest point under all the planes, which is the next w to try. The
// cheapest choice there is the next sample. The rounds end when that highest
// point is no higher than what was reached. The program's duals weigh the
// samples into a *mixture*, which fits on average. The hinges' prices are
// further multipliers, each with a cap of its own.
//
// For example, take one moment and a limit of 6. A sample of cost 10 and usage
// 8 is the plane 10 + 2w, and one of cost 16 and usage 2 is 16 - 4w. They meet
// at w = 1, where the value is 12, with a mixture of 2/3 and 1/3. If no choice
// has cost + usage below 18, then L(1) = 12 is the best bound that multipliers
// give. Only branching can close the rest of the gap to 16.
#ifndef SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_
#define SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_

#include <memory>
#include <utility>
#include <vector>

#include "core/solver/effort.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

// A complete choice, evaluated.
struct Sample {
  Values values;
  Outcome outcome;
  double peak = 0;  // Forbidden if the cost is, so that it fits no limit.
};
using SamplePtr = std::shared_ptr<const Sample>;

// Multipliers under which the best known sample looks as bad as it can.
struct Proposal {
  Multipliers multipliers;
  // That sample's cost, with usage beyond the limit priced. No multipliers give
  // a higher bound, unless they are `capped`.
  double value = 0;
  bool capped = false;  // Higher multipliers would raise the value.
  // So might higher prices of hinges, which the next proposal may have.
  bool prices_capped = false;
  // The samples whose mixture would be best, by falling weight.
  std::vector<SamplePtr> mixture;
};

class MultiplierSearch {
 public:
  MultiplierSearch(double usage_limit, Effort& effort)
      : limit_(usage_limit), effort_(effort) {}

  // The sample's cost is finite.
  void Add(SamplePtr sample);
  void Replace(std::vector<SamplePtr> samples) {
    samples_ = std::move(samples);
  }
  const std::vector<SamplePtr>& samples() const { return samples_; }

  // The sample's cost, with its usage beyond the limit at `multipliers`.
  double Value(const Sample& sample, const Multipliers& multipliers) const;

  // That share of the way from `a` to `b`. There is a sample.
  Multipliers Between(const Multipliers& a, const Multipliers& b,
                      double share) const;

  // There is a sample. The multipliers add up to at most `cap`. The share
  // `spread` of them lies on all moments alike.
  Proposal Propose(double cap, double spread);

 private:
  // Moments that are priced together, with weights that add up to 1. Repeated
  // parts of a problem overrun at many moments, which one by one would each
  // take a round.
  using Bundle = std::vector<std::pair<int, double>>;

  struct Solution {
    std::vector<double> multipliers;  // By bundle.
    std::vector<double> prices;       // By hinge.
    std::vector<double> weights;      // By sample.
    double value;
    double overrun;  // Of the mixture, at its worst bundle. At least 0.
  };

  double Overrun(const Bundle& bundle, const std::vector<double>& usage) const;
  // Those with an excess in some sample, the greatest first.
  std::vector<int> BentHinges() const;
  Solution Solve(double cap) const;
  // Adds a bundle of the moments where the mixture overruns by more than the
  // solution knows. Returns whether there are any.
  bool AddBundle(const Solution& solution);
  void Forget(const Solution& solution);

  double limit_;
  Effort& effort_;
  std::vector<SamplePtr> samples_;
  std::vector<Bundle> bundles_;
  // By hinge. They rise in stages, since far too high prices teach nothing.
  std::vector<double> price_caps_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_
