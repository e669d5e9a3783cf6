#include "core/solver/branch_and_bound.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "core/solver/beam.h"
#include "core/solver/branching.h"
#include "core/solver/loads.h"

namespace shardplan::solver {
namespace {

// While it has cost little, the search aims at this share of the gap: the first
// choice within the gap is often just short of the best.
constexpr double kEarlyGapShare = 0.25;
constexpr int64_t kSlightWork = 100'000'000;
constexpr int kFirstSweeps = 4;
constexpr int kFirstWidth = 4;
// A beam keeps its width times the number of variables in memory.
constexpr int64_t kMostBeamEntries = 1 << 22;
constexpr int kWidest = 4096;
constexpr int kWidestBeforeSplit = 128;
constexpr int kWidestInBranch = 16;
constexpr int kMostRounds = 200;
constexpr int kMostRoundsInBranch = 12;
constexpr int64_t kIterationsWorthEnumerating = 8;
constexpr int64_t kMostWorkToMatch = 1'000'000;
// Where usage outweighs cost, a moment with no multiplier at all becomes the
// next peak.
constexpr double kSpreadForLeastPeak = 1e-6;
constexpr double kCapGrowth = 4;
// If no choice fits by then, few do, and the search for the least peak is
// quicker.
constexpr int kMostRaisesInVain = 4;

// At about this multiplier, the sample's usage counts as much as its cost.
double FirstCap(const Sample& sample) {
  const double cost = sample.outcome.cost;
  if (cost == 0 || cost == kForbidden) {
    return std::numeric_limits<double>::min();
  }
  return cost / std::max(sample.peak, 1.0) / kCapGrowth;
}

}  // namespace

BranchAndBound::BranchAndBound(Problem& problem, Objective objective,
                               double relative_gap, int64_t work_limit,
                               Effort& effort)
    : problem_(problem),
      objective_(objective),
      relative_gap_(relative_gap),
      work_left_(work_limit),
      effort_(effort),
      iteration_began_(effort.spent()),
      relaxation_(problem, effort),
      multiplier_search_(objective.limit, effort),
      incumbent_(problem, objective, effort) {
  regions_.insert({0, {.domains = relaxation_.domains(), .is_root = true}});
}

void BranchAndBound::RestartFrom(const Values& values) {
  const double bound = regions_.empty() ? 0 : lower_bound();
  const SamplePtr sample = incumbent_.Try(values);
  if (sample->outcome.cost != kForbidden) multiplier_search_.Add(sample);
  regions_ = {{bound,
               {.domains = Domains(relaxation_.domains().size(), true),
                .bound = bound,
                .is_root = true}}};
  multiplier_cap_ = std::max(multiplier_cap_, FirstCap(*sample));
}

bool BranchAndBound::exhausted() const {
  return regions_.empty() || work_left_ <= 0 || effort_.stopped();
}

double BranchAndBound::lower_bound() const {
  return std::min(incumbent_.value(),
                  regions_.empty() ? kForbidden : regions_.begin()->first);
}

bool BranchAndBound::OutOfWork() const {
  return effort_.stopped() || effort_.spent() - iteration_began_ >= work_left_;
}

bool BranchAndBound::WithinGap(double bound, double gap) const {
  const double best = incumbent_.value();
  return bound == kForbidden ||
         (best != kForbidden && best <= bound * (1 + gap + kRounding));
}

bool BranchAndBound::Satisfied(const Region& region) const {
  const bool has_time =
      region.is_root && effort_.spent() - iteration_began_ < kSlightWork;
  return WithinGap(region.bound,
                   relative_gap_ * (has_time ? kEarlyGapShare : 1));
}

double BranchAndBound::Tolerance(double bound) const {
  return std::abs(bound) * std::clamp(relative_gap_ / 4, kRounding, 0.01);
}

bool BranchAndBound::Contains(const Domains& domains,
                              const Values& values) const {
  effort_.Add(std::ssize(values));
  for (int variable = 0; variable < std::ssize(values); ++variable) {
    if (!domains[relaxation_.first_value(variable) + values[variable]]) {
      return false;
    }
  }
  return true;
}

BranchAndBound::Round BranchAndBound::RunRound(const Multipliers& multipliers,
                                               Intensity intensity,
                                               Region& region) {
  relaxation_.SetMultipliers(multipliers);
  const double allowance =
      multipliers.total() == 0 ? 0 : multipliers.total() * objective_.limit;
  const auto raise = [&](double bound) {
    if (bound <= region.bound) return;
    region.bound = bound;
    region.multipliers = multipliers;
  };
  double bound = -kForbidden;
  for (int sweep = 0; sweep < intensity.sweeps; ++sweep) {
    const double before = bound;
    // Rounding in the allowance must not pass for a bound.
    bound = relaxation_.Sweep(incumbent_.value() + allowance) -
            allowance * (1 + kRounding / 1000);
    raise(bound);
    if (WithinGap(bound, relative_gap_ * kEarlyGapShare) && incumbent_.best()) {
      return {};
    }
    if (bound - before <= Tolerance(bound) / 16 || OutOfWork()) break;
  }

  if (multipliers.total() == 0 && bound != kForbidden)
    cost_scale_ = std::abs(bound);
  BeamResult beam =
      BeamSearch(relaxation_, intensity.width, cost_scale_, effort_);
  raise(bound + beam.least_excess);
  return {incumbent_.Try(std::move(beam.values)),
          beam.excess - beam.least_excess};
}

std::optional<Proposal> BranchAndBound::NextProposal(
    double reached, std::vector<SamplePtr>& mixture) {
  if (multiplier_search_.samples().empty()) return std::nullopt;
  const bool soft = objective_.penalty != kForbidden;
  if (multiplier_cap_ == 0) {
    multiplier_cap_ =
        soft ? objective_.penalty : FirstCap(*multiplier_search_.samples()[0]);
  }
  const double spread = soft ? kSpreadForLeastPeak : 0;
  Proposal proposal = multiplier_search_.Propose(multiplier_cap_, spread);
  if (proposal.capped && !soft &&
      multiplier_cap_ < kCapGrowth * problem_.most_cost) {
    if (incumbent_.value() == kForbidden &&
        ++raises_in_vain_ > kMostRaisesInVain) {
      mixture = proposal.mixture;
      return std::nullopt;
    }
    multiplier_cap_ *= kCapGrowth;
    proposal = multiplier_search_.Propose(multiplier_cap_, spread);
  }
  mixture = proposal.mixture;
  if (proposal.value - reached <= Tolerance(reached)) return std::nullopt;
  return proposal;
}

std::vector<SamplePtr> BranchAndBound::Explore(Region& region) {
  relaxation_.Restrict(region.domains);
  multiplier_search_.RemoveIf([&](const Sample& sample) {
    return !Contains(region.domains, sample.values);
  });
  const int64_t widest = std::min<int64_t>(
      region.is_root ? kWidest : kWidestInBranch,
      kMostBeamEntries / (1 + std::ssize(problem_.variables)));
  const int rounds = region.is_root ? kMostRounds : kMostRoundsInBranch;

  Intensity intensity = {kFirstSweeps, kFirstWidth};
  Multipliers multipliers = region.multipliers;
  std::vector<SamplePtr> mixture;
  for (int i = 0; i < rounds; ++i) {
    const Round round = RunRound(multipliers, intensity, region);
    if (!round.sample || Satisfied(region)) break;
    mixture = {round.sample};
    if (round.sample->outcome.cost != kForbidden)
      multiplier_search_.Add(round.sample);
    if (OutOfWork()) break;

    if (objective_.limit != kForbidden) {
      double reached = kForbidden;
      for (const SamplePtr& sample : multiplier_search_.samples()) {
        reached =
            std::min(reached, multiplier_search_.Value(*sample, multipliers));
      }
      if (const std::optional<Proposal> proposal =
              NextProposal(reached, mixture)) {
        multipliers = proposal->multipliers;
        // Rough answers are enough only while the multipliers are far off.
        if (round.doubt < proposal->value - reached) continue;
        if (intensity.width >= kWidestInBranch) continue;
      } else {
        Recombine(mixture);
        if (Satisfied(region) || incumbent_.value() == kForbidden) break;
      }
    }
    if (round.doubt <= Tolerance(region.bound)) break;
    // What multipliers leave open, only splitting can close.
    const double open = incumbent_.value() - region.bound;
    if (intensity.width >= kWidestBeforeSplit && open > 2 * round.doubt) break;
    if (intensity.width >= kWidestBeforeSplit && mixture.size() > 1) break;
    if (intensity.width > widest / 2) break;
    intensity = {std::min(intensity.sweeps * 2, 64), intensity.width * 2};
  }
  return mixture;
}

void BranchAndBound::Recombine(const std::vector<SamplePtr>& mixture) {
  if (mixture.size() < 2 || objective_.penalty != kForbidden) return;
  for (const SamplePtr& cheaper : mixture) {
    if (cheaper->peak <= objective_.limit) continue;
    if (cheaper->outcome.cost >= incumbent_.value()) continue;
    for (const SamplePtr& fitting : mixture) {
      if (fitting->peak > objective_.limit) continue;
      incumbent_.Splice(*fitting, *cheaper);
    }
    if (incumbent_.value() == kForbidden) continue;
    const SamplePtr best = incumbent_.best();
    incumbent_.Splice(*best, *cheaper);
    incumbent_.Graft(*cheaper);
  }
}

void BranchAndBound::Branch(Region region,
                            const std::vector<SamplePtr>& mixture) {
  region.is_root = false;
  region.domains = relaxation_.domains();
  effort_.Add(8 * std::ssize(region.domains));
  // Trying every choice beats a few more iterations like this one.
  const int64_t few =
      1 + kIterationsWorthEnumerating *
              std::min(effort_.spent() - iteration_began_, kMostWorkToMatch) /
              incumbent_.work_per_try();
  if (VisitIfFew(relaxation_, region.domains, few, [&](const Values& values) {
        if (!effort_.stopped()) incumbent_.Try(values);
      })) {
    return;
  }
  auto halves = SplitDomains(relaxation_, region.domains, mixture);
  for (Domains* half : {&halves.first, &halves.second}) {
    regions_.insert(
        {region.bound, {std::move(*half), region.multipliers, region.bound}});
  }
}

void BranchAndBound::Iterate() {
  iteration_began_ = effort_.spent();
  Region region = std::move(regions_.extract(regions_.begin()).mapped());
  // A search for the least peak has no use for a higher one than it knows.
  const SamplePtr& best = incumbent_.best();
  const double limit = objective_.penalty == kForbidden ? objective_.limit
                       : best                           ? best->peak
                                                        : kForbidden;
  effort_.Add(4 * std::ssize(region.domains));
  if (!WithinGap(region.bound, 0) &&
      DropOverloads(relaxation_, limit, region.domains)) {
    const std::vector<SamplePtr> mixture = Explore(region);
    if (!WithinGap(region.bound, 0)) Branch(std::move(region), mixture);
  }
  work_left_ -= effort_.spent() - iteration_began_;
}

}  // namespace shardplan::solver
