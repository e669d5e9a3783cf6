// Finds the multipliers of usage that give the best bound: Lagrange
// multipliers, by cutting planes.
#ifndef SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_
#define SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_

#include <functional>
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
  // The samples whose mixture would be best, by falling weight.
  std::vector<SamplePtr> mixture;
};

class MultiplierSearch {
 public:
  MultiplierSearch(double usage_limit, Effort& effort)
      : limit_(usage_limit), effort_(effort) {}

  // The sample's cost is finite.
  void Add(SamplePtr sample);
  void RemoveIf(const std::function<bool(const Sample&)>& unwanted);
  const std::vector<SamplePtr>& samples() const { return samples_; }

  // The sample's cost, with its usage beyond the limit at `multipliers`.
  double Value(const Sample& sample, const Multipliers& multipliers) const;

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
    std::vector<double> weights;      // By sample.
    double value;
    double overrun;  // Of the mixture, at its worst bundle. At least 0.
  };

  double Overrun(const Bundle& bundle, const std::vector<double>& usage) const;
  Solution Solve(double cap) const;
  // Adds a bundle of the moments where the mixture overruns by more than the
  // solution knows. Returns whether there are any.
  bool AddBundle(const Solution& solution);
  void Forget(const Solution& solution);

  double limit_;
  Effort& effort_;
  std::vector<SamplePtr> samples_;
  std::vector<Bundle> bundles_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_MULTIPLIER_SEARCH_H_
