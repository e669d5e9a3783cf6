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
constexpr int kFirstWidth = 4;
constexpr int kMostSweeps = 128;
// A sweep that gains less than this share of the tolerance is the last.
constexpr double kLeastGainPerSweep = 1.0 / 128;
// A beam keeps its width times the number of variables in memory.
constexpr int64_t kMostBeamEntries = 1 << 22;
constexpr int kWidest = 4096;
constexpr int kWidestInBranch = 512;
// A branch starts with this much less than the width that its parent reached.
constexpr int kNarrowing = 8;
// From these widths on, a round must remove a share of the doubt to be followed
// by a harder one. The first is for when the sweeps have settled.
constexpr int kWidestInVainIfSettled = 16;
constexpr int kWidestInVain = 128;
constexpr double kLeastGainPerRound = 0.125;
// How many times a gap must exceed what rounds could close, to be split.
constexpr double kWorthSplitting = 4;
constexpr size_t kMostGuides = 4;
constexpr size_t kMostRecombined = 4;
// Of all regions' starts together.
constexpr size_t kMostSavedMessages = 1 << 21;
constexpr int kMostRounds = 200;
constexpr int kMostRoundsInBranch = 12;
constexpr int64_t kIterationsWorthEnumerating = 8;
constexpr int64_t kMostWorkToMatch = 1'000'000;
// Where usage outweighs cost, a moment with no multiplier at all becomes the
// next peak.
constexpr double kSpreadForLeastPeak = 1e-6;
constexpr double kFirstStride = 0.125;
constexpr double kCapGrowth = 4;
// Of the multipliers that gave a region its bound. The cap then grows once.
constexpr double kCapInBranch = 0.75;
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
      work_limit_(work_limit),
      effort_(effort),
      iteration_began_(effort.spent()),
      relaxation_(problem, effort),
      multiplier_search_(objective.limit, effort),
      incumbent_(problem, objective, effort),
      progress_(relative_gap) {
  regions_.insert({0, {.domains = relaxation_.domains(), .is_root = true}});
}

void BranchAndBound::RestartFrom(const Values& values) {
  const double bound = regions_.empty() ? 0 : lower_bound();
  const SamplePtr sample = incumbent_.Try(values);
  if (sample->outcome.cost != kForbidden) multiplier_search_.Add(sample);
  const Multipliers multipliers =
      regions_.empty() ? Multipliers() : regions_.begin()->second.multipliers;
  regions_ = {{bound,
               {.domains = Domains(relaxation_.domains().size(), true),
                .multipliers = multipliers,
                .bound = bound,
                .is_root = true,
                .samples = multiplier_search_.samples()}}};
}

bool BranchAndBound::exhausted() const {
  return regions_.empty() || work_done_ >= work_limit_ || progress_.stalled() ||
         effort_.stopped();
}

double BranchAndBound::lower_bound() const {
  return std::min(incumbent_.value(),
                  regions_.empty() ? kForbidden : regions_.begin()->first);
}

bool BranchAndBound::OutOfWork() const {
  return effort_.stopped() || progress_.stalled() || work() >= work_limit_;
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

void BranchAndBound::NoteProgress(double bound) {
  bound = std::min(bound, lower_bound());
  progress_.Note(work(),
                 bound > 0 ? incumbent_.value() / bound - 1 : kForbidden);
}

std::vector<const Values*> BranchAndBound::Guides(
    const Multipliers& multipliers) const {
  std::vector<std::pair<double, size_t>> ranked;
  const std::vector<SamplePtr>& samples = multiplier_search_.samples();
  ranked.reserve(samples.size());
  for (size_t i = 0; i < samples.size(); ++i) {
    ranked.emplace_back(multiplier_search_.Value(*samples[i], multipliers), i);
  }
  std::sort(ranked.begin(), ranked.end());
  std::vector<const Values*> guides;
  if (incumbent_.best()) guides.push_back(&incumbent_.best()->values);
  for (const auto& [value, i] : ranked) {
    if (guides.size() >= kMostGuides) break;
    if (samples[i] != incumbent_.best()) guides.push_back(&samples[i]->values);
  }
  return guides;
}

BranchAndBound::Round BranchAndBound::RunRound(const Multipliers& multipliers,
                                               int width, Region& region) {
  relaxation_.SetMultipliers(multipliers);
  const double allowance =
      multipliers.total() == 0 ? 0 : multipliers.total() * objective_.limit;
  const auto raise = [&](double bound) {
    if (bound <= region.bound) return;
    region.bound = bound;
    region.multipliers = multipliers;
  };
  const double first_bound = region.bound;
  double bound = -kForbidden;
  bool settled = false;
  for (int sweep = 0; sweep < std::min(width, kMostSweeps); ++sweep) {
    const double before = bound;
    // Rounding in the allowance must not pass for a bound.
    bound = relaxation_.Sweep(incumbent_.value() + allowance) -
            allowance * (1 + kRounding / 1000);
    raise(bound);
    if (Satisfied(region) && incumbent_.best()) {
      return {};
    }
    settled = std::abs(bound - before) <= kLeastGainPerSweep * Tolerance(bound);
    if (settled || OutOfWork()) break;
  }

  if (multipliers.total() == 0 && bound != kForbidden)
    cost_scale_ = std::abs(bound);
  BeamResult beam =
      BeamSearch(relaxation_, width, cost_scale_, effort_, Guides(multipliers));
  raise(bound + beam.least_excess);
  return {incumbent_.Try(std::move(beam.values)),
          beam.excess - beam.least_excess, region.bound - first_bound, settled};
}

bool BranchAndBound::SeeksFit(const Proposal& proposal) const {
  return proposal.capped && objective_.penalty == kForbidden &&
         multiplier_cap_ < problem_.most_cost &&
         incumbent_.value() != kForbidden &&
         !WithinGap(proposal.value, relative_gap_);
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
  while (proposal.prices_capped &&
         proposal.value - reached <= Tolerance(reached)) {
    proposal = multiplier_search_.Propose(multiplier_cap_, spread);
  }
  mixture = proposal.mixture;
  if (proposal.value - reached <= Tolerance(reached) && !SeeksFit(proposal)) {
    return std::nullopt;
  }
  return proposal;
}

double BranchAndBound::Reached(const Multipliers& multipliers) const {
  double reached = kForbidden;
  for (const SamplePtr& sample : multiplier_search_.samples()) {
    reached = std::min(reached, multiplier_search_.Value(*sample, multipliers));
  }
  return reached;
}

bool BranchAndBound::Outweighs(const Proposal& proposal, const Region& region,
                               double times) const {
  return !proposal.capped && incumbent_.value() != kForbidden &&
         incumbent_.value() - proposal.value >
             times * (proposal.value - region.bound);
}

bool BranchAndBound::WorthHarderRound(const Round& round, int width,
                                      const Region& region) const {
  if (round.doubt <= Tolerance(region.bound)) return false;
  // What multipliers leave open, only splitting can close.
  const double open = incumbent_.value() - region.bound;
  if (width > kFirstWidth && open > kWorthSplitting * round.doubt) return false;
  return round.gain > kLeastGainPerRound * round.doubt ||
         width < (round.settled ? kWidestInVainIfSettled : kWidestInVain);
}

std::vector<SamplePtr> BranchAndBound::Explore(Region& region) {
  const bool hard = objective_.penalty == kForbidden;
  relaxation_.Restrict(region.domains);
  if (region.start) relaxation_.Restore(*region.start);
  multiplier_search_.Replace(std::move(region.samples));
  if (hard) multiplier_cap_ = kCapInBranch * region.multipliers.total();
  const int64_t widest = std::min<int64_t>(
      region.is_root ? kWidest : kWidestInBranch,
      kMostBeamEntries / (1 + std::ssize(problem_.variables)));
  const int rounds = region.is_root ? kMostRounds : kMostRoundsInBranch;

  int& width = region.width = std::max(kFirstWidth, region.width / kNarrowing);
  Multipliers multipliers = region.multipliers;
  std::vector<SamplePtr> mixture;
  double promised = kForbidden;  // By the last proposal.
  double stride = kFirstStride;
  for (int i = 0; i < rounds; ++i) {
    const Round round = RunRound(multipliers, width, region);
    if (!round.sample || Satisfied(region)) break;
    mixture = {round.sample};
    if (round.sample->outcome.cost != kForbidden)
      multiplier_search_.Add(round.sample);
    // Hinges' prices take many rounds in which nothing seems to be gained.
    if (problem_.hinges == 0 || !region.is_root) NoteProgress(region.bound);

    if (objective_.limit != kForbidden || problem_.hinges > 0) {
      const double reached = Reached(multipliers);
      const std::optional<Proposal> proposal = NextProposal(reached, mixture);
      if (!proposal || Outweighs(*proposal, region, 1) || OutOfWork()) {
        Recombine(mixture, region);
        if (Satisfied(region) || OutOfWork()) break;
      }
      if (!proposal && incumbent_.value() == kForbidden) break;
      if (proposal) {
        if (hard && mixture.size() > 1 &&
            Outweighs(*proposal, region, kWorthSplitting) &&
            !WithinGap(proposal->value, relative_gap_)) {
          break;
        }
        // Staying near the best multipliers so far keeps the messages of use. A
        // branch has samples only on one side of them at first, which say in
        // which direction to go but not how far.
        double share =
            std::exchange(promised, proposal->value) == proposal->value ? 1
                                                                        : 0.5;
        if (!region.is_root && mixture.size() == 1) {
          share = std::exchange(stride, std::min(1.0, 2 * stride));
        }
        if (!hard || region.multipliers.total() == 0) share = 1;
        multipliers = multiplier_search_.Between(region.multipliers,
                                                 proposal->multipliers, share);
        // Rough answers are enough only while the multipliers are far off.
        if (round.doubt < proposal->value - reached || SeeksFit(*proposal))
          continue;
      }
    }
    if (OutOfWork() || width > widest / 2 ||
        !WorthHarderRound(round, width, region))
      break;
    width *= 2;
  }
  return mixture;
}

void BranchAndBound::Recombine(std::vector<SamplePtr> mixture,
                               const Region& region) {
  mixture.resize(std::min(mixture.size(), kMostRecombined));
  if (mixture.size() < 2 || objective_.penalty != kForbidden) return;
  if (std::exchange(recombined_, mixture) == mixture) return;
  if (problem_.hinges > 0 && region.is_root) {
    if (!tuning_)
      tuning_.emplace(problem_, objective_.limit, incumbent_, effort_);
    for (SamplePtr& tuned : tuning_->Run(multiplier_search_.samples(),
                                         region.multipliers.total())) {
      multiplier_search_.Add(std::move(tuned));
    }
    if (incumbent_.value() != kForbidden) return;
  }
  for (const SamplePtr& cheaper : mixture) {
    if (cheaper->peak <= objective_.limit) continue;
    if (cheaper->outcome.cost >= incumbent_.value()) continue;
    for (const SamplePtr& dearer : mixture) {
      if (dearer->outcome.cost <= cheaper->outcome.cost) continue;
      incumbent_.Splice(*dearer, *cheaper);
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
  Split split = SplitDomains(relaxation_, region.domains, mixture);
  std::shared_ptr<const Relaxation::Snapshot> start;
  if ((1 + regions_.size()) * relaxation_.snapshot_size() <=
      kMostSavedMessages) {
    start = std::make_shared<const Relaxation::Snapshot>(relaxation_.Save());
  }
  for (Domains* half : {&split.first, &split.second}) {
    std::vector<SamplePtr> samples = multiplier_search_.samples();
    std::erase_if(samples, [&](const SamplePtr& sample) {
      return !(*half)[relaxation_.first_value(split.variable) +
                      sample->values[split.variable]];
    });
    regions_.insert({region.bound,
                     {.domains = std::move(*half),
                      .multipliers = region.multipliers,
                      .bound = region.bound,
                      .width = region.width,
                      .samples = std::move(samples),
                      .start = start}});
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
  work_done_ += effort_.spent() - iteration_began_;
}

}  // namespace shardplan::solver
