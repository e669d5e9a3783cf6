#include "core/search/split_search.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"
#include "core/cost/kernel_cost.h"

namespace shardplan {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// What is known of a stage with certain segments.
struct Bound {
  enum class From { kKernels, kNoBudget, kFinal };
  double seconds;  // Amortized.
  From from = From::kKernels;
};

class SplitSearch {
 public:
  SplitSearch(const PlanContext& whole, const StageCutter& cutter,
              StagePlanner& planner, const Schedule& schedule,
              const Split& start, int reach, double relative_gap)
      : cutter_(cutter),
        planner_(planner),
        schedule_(schedule),
        start_(start),
        budget_(whole.budget),
        relative_gap_(relative_gap),
        stages_(schedule.stages),
        fixed_(static_cast<int>(start.size()) - stages_) {
    const int first = fixed_ == 0 ? 0 : start[fixed_ - 1];
    ends_.push_back({first, first});
    for (int stage = 0; stage < stages_; ++stage) {
      const int end = start[fixed_ + stage];
      const int most = start.back() - (stages_ - 1 - stage);
      ends_.push_back({stage == stages_ - 1
                           ? end
                           : std::max(end - reach, first + stage + 1),
                       std::min(end + reach, most)});
    }
    SetRoughBounds(LeastKernelSeconds(whole));
  }

  absl::StatusOr<FoundSplit> Run() && {
    Ends ends(start_.begin() + fixed_, start_.end());
    ends.insert(ends.begin(), ends_[0].least);
    ASSIGN_OR_RETURN(const Ends roughly_best, Best(kNever));
    const double rough_bound = Seconds(roughly_best);
    // The first bounds are those of `start`, which is often the best.
    while (Roughest(ends) != Bound::From::kFinal && Seconds(ends) != kNever) {
      RETURN_IF_ERROR(Refine(ends));
    }
    best_ = ends;
    const int64_t last_work = 2 * planner_.solver_work() + kMoreWork;
    for (int round = 0;; ++round) {
      ASSIGN_OR_RETURN(ends, Best(Seconds(best_)));
      if (ends.empty()) return FoundSplit{start_, rough_bound};
      const double bound = Seconds(ends);
      if (Roughest(ends) == Bound::From::kFinal && bound < Seconds(best_))
        best_ = ends;
      if (Seconds(best_) <= bound * (1 + relative_gap_ / 2))
        return Found(best_, bound);
      if (round == kMostRounds || planner_.solver_work() > last_work) {
        // This one may fit, which is more than is known of any other.
        return Found(Seconds(best_) == kNever ? ends : best_, bound);
      }
      RETURN_IF_ERROR(Refine(ends));
    }
  }

 private:
  static constexpr int kMostRounds = 400;
  // Other splits get as much of the solver's work as the first, and this.
  static constexpr int64_t kMoreWork = 3'000'000'000;
  static constexpr int kWorkPerCutNode = 64;

  // Where the first stage's last chunk begins, then where each stage's ends.
  using Ends = std::vector<int>;
  struct Range {
    int least;
    int most;
    int size() const { return most - least + 1; }
  };
  // The stages up to some end.
  struct Prefix {
    double most;
    double sum;
    int begin;   // Of its last stage.
    int before;  // Among the prefixes that end there.
  };

  Bound& BoundOf(int stage, int begin, int end) {
    return bounds_[stage]
                  [(begin - ends_[stage].least) * ends_[stage + 1].size() +
                   end - ends_[stage + 1].least];
  }
  Bound& BoundOf(int stage, const Ends& ends) {
    return BoundOf(stage, ends[stage], ends[stage + 1]);
  }

  void SetRoughBounds(const std::vector<double>& seconds) {
    std::vector<double> before = {0};
    for (const double more : seconds) before.push_back(before.back() + more);
    for (int stage = 0; stage < stages_; ++stage) {
      double earlier = 0;
      for (int chunk = stage; chunk < fixed_; chunk += stages_) {
        earlier +=
            before[start_[chunk]] - before[chunk == 0 ? 0 : start_[chunk - 1]];
      }
      std::vector<Bound>& bounds = bounds_.emplace_back();
      for (int begin = ends_[stage].least; begin <= ends_[stage].most;
           ++begin) {
        for (int end = ends_[stage + 1].least; end <= ends_[stage + 1].most;
             ++end) {
          bounds.push_back(
              {begin < end ? earlier + (before[end] - before[begin]) : kNever});
        }
      }
    }
  }

  double Seconds(const Ends& ends) {
    double most = 0;
    double sum = 0;
    for (int stage = 0; stage < stages_; ++stage) {
      most = std::max(most, BoundOf(stage, ends).seconds);
      sum += BoundOf(stage, ends).seconds;
    }
    return most == kNever ? kNever : StepSeconds(schedule_, most, sum);
  }

  Bound::From Roughest(const Ends& ends) {
    Bound::From roughest = Bound::From::kFinal;
    for (int stage = 0; stage < stages_; ++stage) {
      roughest = std::min(roughest, BoundOf(stage, ends).from);
    }
    return roughest;
  }

  Split ToSplit(const Ends& ends) const {
    Split split(start_.begin(), start_.begin() + fixed_);
    split.insert(split.end(), ends.begin() + 1, ends.end());
    return split;
  }

  FoundSplit Found(const Ends& ends, double bound) {
    FoundSplit found = {ToSplit(ends), bound};
    for (int stage = 0; stage < stages_; ++stage) {
      found.stage_bounds.push_back(BoundOf(stage, ends).seconds);
    }
    return found;
  }

  // Keeps those that no other beats in both the most and the sum.
  static void KeepBest(std::vector<Prefix>& prefixes) {
    absl::c_stable_sort(prefixes, [](const Prefix& a, const Prefix& b) {
      return std::pair(a.most, a.sum) < std::pair(b.most, b.sum);
    });
    double least = kNever;
    std::erase_if(prefixes, [&](const Prefix& prefix) {
      if (prefix.sum >= least * (1 - kTie)) return true;
      least = prefix.sum;
      return false;
    });
  }
  static constexpr double kTie = 1e-13;

  // Empty if no split is left that could fit. Some split takes `cutoff`.
  absl::StatusOr<Ends> Best(double cutoff) {
    // No stage of a better split is slower than this.
    const double slowest = cutoff / StepSeconds(schedule_, 1, 1) * (1 + kTie);
    // By the number of stages, and by where they end.
    std::vector<std::vector<std::vector<Prefix>>> prefixes = {{{Prefix{}}}};
    for (int stage = 0; stage < stages_; ++stage) {
      const Range begins = ends_[stage];
      const Range ends = ends_[stage + 1];
      prefixes.emplace_back(ends.size());
      for (int end = ends.least; end <= ends.most; ++end) {
        std::vector<Prefix>& longer = prefixes.back()[end - ends.least];
        for (int begin = begins.least; begin <= begins.most; ++begin) {
          const double seconds = BoundOf(stage, begin, end).seconds;
          const std::vector<Prefix>& shorter =
              prefixes[stage][begin - begins.least];
          for (int i = 0; seconds != kNever && seconds <= slowest &&
                          i < std::ssize(shorter);
               ++i) {
            longer.push_back({std::max(shorter[i].most, seconds),
                              shorter[i].sum + seconds, begin, i});
          }
        }
        planner_.meter().Add(begins.size() + std::ssize(longer));
        KeepBest(longer);
      }
    }
    RETURN_IF_ERROR(planner_.meter().Check());
    const std::vector<Prefix>& all = prefixes.back()[0];
    if (all.empty()) return Ends();
    const Prefix* prefix =
        &*absl::c_min_element(all, [&](const Prefix& a, const Prefix& b) {
          return StepSeconds(schedule_, a.most, a.sum) <
                 StepSeconds(schedule_, b.most, b.sum);
        });
    Ends ends(stages_ + 1, start_.back());
    for (int stage = stages_ - 1; stage >= 0; --stage) {
      ends[stage] = prefix->begin;
      prefix =
          &prefixes[stage][prefix->begin - ends_[stage].least][prefix->before];
    }
    return ends;
  }

  // All that comes before is one chunk, and so is all that follows. Then the
  // stage sends the least that it could, however the others are cut.
  StageGraph Cut(int stage, int begin, int end) {
    Ends merged(stages_ + 1, ends_[0].least);
    merged[stage] = begin;
    merged[stage + 1] = end;
    std::fill(merged.begin() + stage + 2, merged.end(), start_.back());
    StageGraph cut = cutter_.Cut(ToSplit(merged), stages_, stage);
    planner_.meter().Add(kWorkPerCutNode * std::ssize(cut.graph.nodes));
    return cut;
  }

  int LikenessOf(int stage, int begin, int end) {
    // With one chunk, a stage's graph depends on its segments alone.
    const auto [entry, is_new] =
        likeness_of_.try_emplace({fixed_ == 0 ? 0 : stage, begin, end});
    if (is_new) {
      entry->second =
          likenesses_
              .try_emplace(Cut(stage, begin, end).likeness, likenesses_.size())
              .first->second;
    }
    return entry->second;
  }

  // Without the budget, it holds for all stages that are alike.
  absl::StatusOr<Bound> Search(int stage, int begin, int end, bool budgeted) {
    std::optional<Bound>& known =
        known_[{LikenessOf(stage, begin, end), budgeted ? stage : kNone}];
    if (known) return *known;
    const StageGraph cut = Cut(stage, begin, end);
    // No stage has more microbatches in flight than the first.
    Schedule schedule = schedule_;
    schedule.stage = budgeted ? stage : 0;
    RETURN_IF_ERROR(planner_.With(
        cut.graph, cut.options, schedule, budgeted ? budget_ : 0,
        [&](const PlanContext& context) -> absl::Status {
          ASSIGN_OR_RETURN(
              const SearchResult found,
              planner_.Search(context, /*wants_least_peak=*/false));
          const bool is_final =
              budgeted || budget_ == 0 ||
              found.peak_bytes <= static_cast<double>(budget_);
          known = {found.fits ? found.lower_bound : kNever,
                   is_final ? Bound::From::kFinal : Bound::From::kNoBudget};
          return absl::OkStatus();
        }));
    return *known;
  }

  static void Raise(Bound& bound, const Bound& better) {
    bound = {std::max(bound.seconds, better.seconds), better.from};
  }

  // Shares a bound with the stages near `ends` that are alike. Each would
  // otherwise take a round of its own.
  void Share(const Ends& ends, int length, int likeness, const Bound& found) {
    for (int stage = 0; stage < stages_; ++stage) {
      const int first = std::max({ends[stage] - kNear, ends_[stage].least,
                                  ends_[stage + 1].least - length});
      const int last = std::min({ends[stage] + kNear, ends_[stage].most,
                                 ends_[stage + 1].most - length});
      for (int begin = first; begin <= last; ++begin) {
        Bound& bound = BoundOf(stage, begin, begin + length);
        if (bound.from == Bound::From::kKernels &&
            LikenessOf(stage, begin, begin + length) == likeness) {
          Raise(bound, found);
        }
      }
    }
  }
  static constexpr int kNear = 4;

  // Improves the roughest of the split's bounds.
  absl::Status Refine(const Ends& ends) {
    const Bound::From roughest = Roughest(ends);
    const bool budgeted = roughest == Bound::From::kNoBudget;
    for (int stage = 0; stage < stages_ && Seconds(ends) != kNever; ++stage) {
      if (BoundOf(stage, ends).from != roughest) continue;
      const int begin = ends[stage];
      const int end = ends[stage + 1];
      ASSIGN_OR_RETURN(const Bound found, Search(stage, begin, end, budgeted));
      Raise(BoundOf(stage, ends), found);
      if (!budgeted)
        Share(ends, end - begin, LikenessOf(stage, begin, end), found);
    }
    return planner_.meter().Check();
  }

  const StageCutter& cutter_;
  StagePlanner& planner_;
  const Schedule schedule_;
  const Split& start_;
  const int64_t budget_;
  const double relative_gap_;
  const int stages_;
  const int fixed_;                         // How many chunks stay as they are.
  std::vector<Range> ends_;                 // As Ends are.
  std::vector<std::vector<Bound>> bounds_;  // By stage, begin and end.
  Ends best_;  // Of the splits whose bounds are final, or else `start`.
  absl::flat_hash_map<std::string, int> likenesses_;
  absl::flat_hash_map<std::tuple<int, int, int>, int> likeness_of_;
  // By likeness, and with the budget by stage.
  absl::flat_hash_map<std::pair<int, int>, std::optional<Bound>> known_;
};

}  // namespace

std::vector<double> LeastKernelSeconds(const PlanContext& whole) {
  const Program& program = whole.program;
  const auto processes = static_cast<double>(whole.mesh.process_count());
  std::vector<double> seconds(program.SegmentCount());
  for (int index = 0; index < std::ssize(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    if (node.role != Role::kForward && node.role != Role::kGradient) continue;
    const Signature& signature = program.OpOf(index).signature;
    seconds[node.segment] +=
        KernelCost(signature, FactorCuts(signature.factors.size()), whole.mesh,
                   whole.pricing.cluster)
            .compute_seconds /
        processes;
  }
  return seconds;
}

Split BalancedSplit(const std::vector<double>& seconds, int chunks) {
  const double total = absl::c_accumulate(seconds, 0.0);
  const auto segments = static_cast<int>(seconds.size());
  Split split;
  int end = 0;
  double sum = 0;
  for (int chunk = 1; chunk < chunks; ++chunk) {
    sum += seconds[end++];
    while (segments - end > chunks - chunk &&
           sum + seconds[end] / 2 < total * chunk / chunks) {
      sum += seconds[end++];
    }
    split.push_back(end);
  }
  split.push_back(segments);
  return split;
}

absl::StatusOr<FoundSplit> FindSplit(const PlanContext& whole,
                                     const StageCutter& cutter,
                                     StagePlanner& planner,
                                     const Schedule& schedule,
                                     const Split& start, int reach,
                                     double relative_gap) {
  return SplitSearch(whole, cutter, planner, schedule, start, reach,
                     relative_gap)
      .Run();
}

}  // namespace shardplan
