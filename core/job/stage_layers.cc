#include "core/job/stage_layers.h"

#include <algorithm>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/job/layout_rules.h"

namespace shardplan {
namespace {

// Up to so many splits are all tried.
constexpr double kFewSplits = 500;
// How many moves in a row may fail, at first and when a split is improved.
constexpr int kFirstPatience = 10;
constexpr int kLastPatience = 100;
// What that may still gain. Where memory is tight, good splits are more uneven.
constexpr double kGain = 0.015;
constexpr double kTightGain = 0.06;

int LeastLayers(int chunk, int chunks) {
  return chunk == 0 || chunk == chunks - 1 ? 0 : 1;
}

struct Trial {
  std::vector<int> counts;
  Estimate estimate;
  Score score;
  // These two fall as stages even out, which the score may show only later.
  double total_excess_bytes = 0;
  double squares = 0;

  auto Rank() const {
    return std::tuple(score.excess_bytes, total_excess_bytes, score.seconds,
                      squares);
  }
};

class Splitter {
 public:
  explicit Splitter(const SplitProblem& problem)
      : problem_(problem),
        schedule_(problem.estimator.schedule()),
        layers_(problem.estimator.layers()),
        chunks_(schedule_.stages * schedule_.chunks) {}

  // With the formula's time.
  Trial Try(std::vector<int> counts) const {
    Estimate estimate = problem_.estimator.Of(counts);
    Trial trial = {std::move(counts),
                   {},
                   Score::Of(*absl::c_max_element(estimate.peak_bytes),
                             problem_.budget_bytes, estimate.formula_seconds)};
    for (int stage = 0; stage < schedule_.stages; ++stage) {
      const StageTime& time = estimate.times[stage];
      trial.total_excess_bytes += std::round(
          std::max(estimate.peak_bytes[stage] - problem_.budget_bytes, 0.0));
      trial.squares += time.Amortized(schedule_) * time.Amortized(schedule_);
    }
    trial.squares = Score::Rounded(trial.squares);
    trial.estimate = std::move(estimate);
    return trial;
  }

  // Gives it the time of running the schedule, which is no less.
  void Run(Trial& trial) const {
    trial.score.seconds =
        Score::Rounded(problem_.estimator.SecondsOf(trial.estimate));
  }

  ScoredSplit Find() && {
    double splits = 1;  // The chunks' ends fall among layers + 1 places.
    for (int i = 1; i < chunks_; ++i) splits = splits * (layers_ + 2 - i) / i;
    std::vector<Trial> starts = OfferStarts();
    double gain = 0;
    if (splits <= kFewSplits) {
      std::vector<int> counts;
      OfferAll(counts, layers_);
    } else {
      gain = AnyOverflows(starts) ? kTightGain : kGain;
      ClimbByFormula(std::move(starts), kFirstPatience);
    }
    Trial& best = best_.value();
    return {std::move(best.counts), best.score, gain};
  }

  ScoredSplit Improve(const std::vector<int>& counts) && {
    Run(best_.emplace(Try(counts)));
    if (std::vector<Trial> starts = OfferStarts(); AnyOverflows(starts)) {
      ClimbByFormula(std::move(starts), kLastPatience);
    }
    Trial trial = best_.value();
    while (Step(trial, kLastPatience, /*runs=*/true)) {
    }
    Trial& best = trial.score < best_.value().score ? trial : best_.value();
    return {std::move(best.counts), best.score};
  }

 private:
  // Of splits that score alike, the first stays.
  void Offer(Trial trial) {
    if (best_ && trial.score >= best_->score) return;
    Run(trial);
    if (!best_ || trial.score < best_->score) best_ = std::move(trial);
  }

  // Even splits, in which the head, and then the embedding, may count as a
  // layer.
  std::vector<Trial> OfferStarts() {
    std::vector<Trial> starts;
    for (int ends = std::max(chunks_ - layers_, 0); ends <= 2; ++ends) {
      starts.push_back(Try(EvenWithEnds(ends)));
      Offer(starts.back());
    }
    return starts;
  }

  static bool AnyOverflows(const std::vector<Trial>& trials) {
    return absl::c_any_of(
        trials, [](const Trial& trial) { return !trial.score.fits(); });
  }

  void ClimbByFormula(std::vector<Trial> starts, int patience) {
    for (Trial& trial : starts) {
      bool moved = false;
      while (Step(trial, patience, /*runs=*/false)) moved = true;
      if (moved) Offer(std::move(trial));
    }
  }

  std::vector<int> EvenWithEnds(int ends) const {
    std::vector<int> counts = EvenStageLayers(layers_ + ends, chunks_);
    if (ends >= 1) --counts.back();
    if (ends == 2) --counts.front();
    return counts;
  }

  // Completes `counts` in every way.
  void OfferAll(std::vector<int>& counts, int left) {
    const auto chunk = static_cast<int>(counts.size());
    if (chunk == chunks_) return Offer(Try(counts));
    const bool is_last = chunk == chunks_ - 1;
    const int most = left - std::max(chunks_ - chunk - 2, 0);
    for (int count = is_last ? left : LeastLayers(chunk, chunks_);
         count <= most; ++count) {
      counts.push_back(count);
      OfferAll(counts, left - count);
      counts.pop_back();
    }
  }

  // From the chunk that can best take a layer to that which should give one.
  std::vector<int> ChunksByLoad(const Trial& trial) const {
    const auto load = [&](int chunk) {
      const int stage = chunk % schedule_.stages;
      const StageTime& time = trial.estimate.times[stage];
      return std::tuple(trial.score.fits()
                            ? Score::Rounded(time.Amortized(schedule_))
                            : trial.estimate.peak_bytes[stage],
                        trial.counts[chunk], -chunk);
    };
    std::vector<decltype(load(0))> loads;
    loads.reserve(chunks_);
    for (int chunk = 0; chunk < chunks_; ++chunk) loads.push_back(load(chunk));
    absl::c_sort(loads);
    std::vector<int> order;
    order.reserve(chunks_);
    for (const auto& [stage, count, later] : loads) order.push_back(-later);
    return order;
  }

  // Makes the first move of one layer that helps, if one of the likeliest does.
  // Unless it `runs` the schedule, it goes by the formula.
  bool Step(Trial& trial, int patience, bool runs) const {
    const std::vector<int> takers = ChunksByLoad(trial);
    std::vector<int> givers;
    std::copy_if(takers.rbegin(), takers.rend(), std::back_inserter(givers),
                 [&](int chunk) {
                   return trial.counts[chunk] > LeastLayers(chunk, chunks_);
                 });
    const auto giver_count = static_cast<int>(givers.size());
    for (int sum = 0; sum < giver_count + chunks_ - 1; ++sum) {
      for (int i = std::max(sum - chunks_ + 1, 0);
           i <= std::min(sum, giver_count - 1); ++i) {
        if (givers[i] == takers[sum - i]) continue;
        if (patience-- == 0) return false;
        std::vector<int> counts = trial.counts;
        --counts[givers[i]];
        ++counts[takers[sum - i]];
        Trial next = Try(std::move(counts));
        if (runs && next.Rank() < trial.Rank()) Run(next);
        if (next.Rank() < trial.Rank()) {
          trial = std::move(next);
          return true;
        }
      }
    }
    return false;
  }

  const SplitProblem& problem_;
  const Schedule& schedule_;
  const int layers_;
  const int chunks_;
  std::optional<Trial> best_;
};

}  // namespace

Score ScoreSplit(const SplitProblem& problem,
                 const std::vector<int>& stage_layers) {
  const Splitter splitter(problem);
  Trial trial = splitter.Try(stage_layers);
  splitter.Run(trial);
  return trial.score;
}

ScoredSplit FindStageLayers(const SplitProblem& problem) {
  return Splitter(problem).Find();
}

ScoredSplit ImproveSplit(const SplitProblem& problem,
                         const std::vector<int>& stage_layers) {
  return Splitter(problem).Improve(stage_layers);
}

}  // namespace shardplan
