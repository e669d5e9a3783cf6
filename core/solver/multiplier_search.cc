#include "core/solver/multiplier_search.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"
#include "core/solver/simplex.h"

namespace shardplan::solver {
namespace {

constexpr size_t kMostKept = 32;  // Of unused samples, and of unused bundles.
constexpr size_t kMostHingesPriced = 256;
constexpr double kFirstPriceCap = 0.125;
constexpr double kPriceCapGrowth = 2;
constexpr int kBundlesPerProposal = 4;
constexpr double kNegligible = 1e-9;

// Erases the oldest items of no weight, until at most kMostKept are left.
template <typename T>
void EraseIdle(const std::vector<double>& weights, std::vector<T>& items) {
  size_t surplus = items.size() - std::min(items.size(), kMostKept);
  std::vector<T> kept;
  for (size_t i = 0; i < items.size(); ++i) {
    if (surplus > 0 && weights[i] == 0) {
      --surplus;
    } else {
      kept.push_back(std::move(items[i]));
    }
  }
  items = std::move(kept);
}

}  // namespace

void MultiplierSearch::Add(SamplePtr sample) {
  const auto same = [&](const SamplePtr& known) {
    return known->outcome.cost == sample->outcome.cost &&
           known->outcome.excesses == sample->outcome.excesses &&
           known->outcome.usage == sample->outcome.usage;
  };
  if (absl::c_none_of(samples_, same)) samples_.push_back(std::move(sample));
}

double MultiplierSearch::Value(const Sample& sample,
                               const Multipliers& multipliers) const {
  double value = sample.outcome.cost - sample.outcome.surcharge;
  for (size_t hinge = 0; hinge < sample.outcome.excesses.size(); ++hinge) {
    value += multipliers.OfHinge(hinge) * sample.outcome.excesses[hinge];
  }
  if (multipliers.total() == 0) return value;
  for (int at = 0; at < std::ssize(sample.outcome.usage); ++at) {
    value +=
        multipliers.Over({at, at + 1}) * (sample.outcome.usage[at] - limit_);
  }
  return value;
}

Multipliers MultiplierSearch::Between(const Multipliers& a,
                                      const Multipliers& b,
                                      double share) const {
  std::vector<double> by_moment(samples_[0]->outcome.usage.size());
  for (int at = 0; at < std::ssize(by_moment); ++at) {
    by_moment[at] =
        (1 - share) * a.Over({at, at + 1}) + share * b.Over({at, at + 1});
  }
  std::vector<double> by_hinge(samples_[0]->outcome.excesses.size());
  for (size_t i = 0; i < by_hinge.size(); ++i) {
    // Halving would never reach 0, where most prices belong.
    if (b.OfHinge(i) == 0) continue;
    by_hinge[i] = (1 - share) * a.OfHinge(i) + share * b.OfHinge(i);
  }
  return Multipliers(by_moment, std::move(by_hinge));
}

double MultiplierSearch::Overrun(const Bundle& bundle,
                                 const std::vector<double>& usage) const {
  double overrun = 0;
  for (const auto& [at, weight] : bundle) {
    overrun += weight * (usage[at] - limit_);
  }
  effort_.Add(std::ssize(bundle));
  return overrun;
}

std::vector<int> MultiplierSearch::BentHinges() const {
  std::vector<std::pair<double, int>> bends;
  for (int hinge = 0; hinge < std::ssize(samples_[0]->outcome.excesses);
       ++hinge) {
    double most = 0;
    for (const SamplePtr& sample : samples_) {
      most = std::max(most, sample->outcome.excesses[hinge]);
    }
    if (most > 0) bends.emplace_back(-most, hinge);
  }
  std::sort(bends.begin(), bends.end());
  std::vector<int> hinges(std::min(bends.size(), kMostHingesPriced));
  for (size_t i = 0; i < hinges.size(); ++i) hinges[i] = bends[i].second;
  return hinges;
}

MultiplierSearch::Solution MultiplierSearch::Solve(double cap) const {
  double usage_unit = kForbidden;
  double cost_unit = kForbidden;
  for (const SamplePtr& sample : samples_) {
    usage_unit = std::min(usage_unit, std::max(sample->peak, 1.0));
    cost_unit = std::min(cost_unit, sample->outcome.cost);
  }
  cost_unit += cap * usage_unit;
  const double multiplier_unit = cost_unit / usage_unit;

  // Over the value, then each bundle's multiplier, then the hinges' prices.
  const std::vector<int> hinges = BentHinges();
  const size_t first_hinge = 1 + bundles_.size();
  const size_t columns = first_hinge + hinges.size();
  std::vector<Constraint> constraints;
  for (const SamplePtr& sample : samples_) {
    const Outcome& outcome = sample->outcome;
    Constraint& under_sample = constraints.emplace_back();
    under_sample = {
        {1}, std::max(0.0, outcome.cost - outcome.surcharge) / cost_unit};
    for (const Bundle& bundle : bundles_) {
      under_sample.coefficients.push_back(-Overrun(bundle, outcome.usage) /
                                          usage_unit);
    }
    for (const int hinge : hinges) {
      under_sample.coefficients.push_back(-outcome.excesses[hinge] / cost_unit);
    }
  }
  constraints.push_back({std::vector<double>(columns), cap / multiplier_unit});
  std::fill_n(constraints.back().coefficients.begin() + 1, bundles_.size(), 1);
  for (size_t column = first_hinge; column < columns; ++column) {
    constraints.push_back({std::vector<double>(columns),
                           price_caps_[hinges[column - first_hinge]]});
    constraints.back().coefficients[column] = 1;
  }

  const auto [x, duals] = MaximizeFirst(std::move(constraints), effort_);
  Solution solution = {
      .multipliers = {x.begin() + 1, x.begin() + first_hinge},
      .prices = std::vector<double>(samples_[0]->outcome.excesses.size()),
      .weights = {duals.begin(), duals.begin() + samples_.size()},
      .value = x[0] * cost_unit,
      .overrun = duals[samples_.size()] * usage_unit};
  for (size_t i = 0; i < hinges.size(); ++i) {
    solution.prices[hinges[i]] =
        std::min(x[first_hinge + i], price_caps_[hinges[i]]);
  }
  // Past the cap by rounding, multipliers would not give a bound.
  const double total = absl::c_accumulate(solution.multipliers, 0.0);
  for (double& multiplier : solution.multipliers) {
    multiplier *= total * multiplier_unit > cap ? cap / total : multiplier_unit;
  }
  return solution;
}

bool MultiplierSearch::AddBundle(const Solution& solution) {
  std::vector<double> beyond(samples_[0]->outcome.usage.size(),
                             -limit_ - solution.overrun);
  for (size_t i = 0; i < samples_.size(); ++i) {
    if (solution.weights[i] == 0) continue;
    for (size_t at = 0; at < beyond.size(); ++at) {
      beyond[at] += solution.weights[i] * samples_[i]->outcome.usage[at];
    }
    effort_.Add(std::ssize(beyond));
  }
  const double worst = *absl::c_max_element(beyond);
  if (worst <= kNegligible * (limit_ + solution.overrun)) return false;
  // Those near the worst: a wider bundle would average the overrun away.
  const double threshold = 0.9 * worst;
  Bundle& bundle = bundles_.emplace_back();
  for (int at = 0; at < std::ssize(beyond); ++at) {
    if (beyond[at] >= threshold) bundle.push_back({at, 0});
  }
  for (auto& [at, weight] : bundle) {
    weight = 1 / static_cast<double>(bundle.size());
  }
  return true;
}

void MultiplierSearch::Forget(const Solution& solution) {
  EraseIdle(solution.weights, samples_);
  EraseIdle(solution.multipliers, bundles_);
}

Proposal MultiplierSearch::Propose(double cap, double spread) {
  price_caps_.resize(samples_[0]->outcome.excesses.size(), kFirstPriceCap);
  Solution solution = Solve(cap);
  for (int i = 0; i < kBundlesPerProposal && AddBundle(solution); ++i) {
    solution = Solve(cap);
  }

  const size_t moments = samples_[0]->outcome.usage.size();
  std::vector<double> by_moment(
      moments, spread * absl::c_accumulate(solution.multipliers, 0.0) /
                   static_cast<double>(moments));
  for (size_t i = 0; i < bundles_.size(); ++i) {
    for (const auto& [at, weight] : bundles_[i]) {
      by_moment[at] += (1 - spread) * weight * solution.multipliers[i];
    }
  }
  Proposal proposal = {.multipliers = Multipliers(by_moment, solution.prices),
                       .value = solution.value,
                       .capped = solution.overrun > kNegligible * limit_};
  for (size_t i = 0; i < price_caps_.size(); ++i) {
    double& most = price_caps_[i];
    if (solution.prices[i] < most * (1 - kNegligible) ||
        most == kMostHingePrice)
      continue;
    proposal.prices_capped = true;
    most = std::min(kPriceCapGrowth * most, kMostHingePrice);
  }
  std::vector<int> order(samples_.size());
  absl::c_iota(order, 0);
  absl::c_stable_sort(order, [&](int a, int b) {
    return solution.weights[a] > solution.weights[b];
  });
  for (const int i : order) {
    if (solution.weights[i] > kNegligible)
      proposal.mixture.push_back(samples_[i]);
  }
  Forget(solution);
  return proposal;
}

}  // namespace shardplan::solver
