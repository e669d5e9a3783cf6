#include "core/job/layout_search.h"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"
#include "core/job/accuracy.h"
#include "core/job/estimate.h"
#include "core/job/layout_bounds.h"
#include "core/job/layout_rules.h"
#include "core/job/layout_space.h"
#include "core/job/sample.h"
#include "core/job/stage_layers.h"

namespace shardplan {
namespace {

// In a WorkMeter's units.
constexpr int64_t kWorkPerBound = 100;
constexpr int64_t kWorkPerSampledLayer = 20'000;
// After so much, a search makes do with the layouts that it has sampled. It has
// less once nothing can fit, and on each larger number of devices.
constexpr int64_t kSearchWork = 150'000'000;
constexpr int64_t kLeastMemoryWork = 30'000'000;
constexpr int64_t kMoreDevicesWork = 15'000'000;

// Bounds are least sure in small jobs, which can also afford the most samples.
constexpr size_t kFewRoots = 500;
constexpr double kWideMargin = 0.05;
constexpr double kNarrowMargin = 0.002;

// What a node's score rests on.
enum class Evidence : uint8_t { kBound, kFirstSplit, kEstimate, kPrice };

struct SearchNode {
  Score score;
  Layout layout;
  Decided level = Decided::kDense;
  Evidence evidence = Evidence::kBound;
  int candidate = kNone;  // With a price.
};

// Of layouts that score alike, the plainer comes first.
auto OrderOf(const SearchNode& node) {
  const Layout& layout = node.layout;
  return std::tuple(node.score, layout.recompute, layout.context,
                    layout.pipeline, layout.tensor, layout.expert_tensor,
                    layout.expert, layout.virtual_stages, layout.zero,
                    layout.sequence_parallel, -layout.micro_batch, node.level,
                    node.evidence);
}

bool ComesLater(const SearchNode& a, const SearchNode& b) {
  return a.score != b.score ? a.score > b.score : OrderOf(a) > OrderOf(b);
}

// Whether they differ only in a ZeRO level that changes nothing.
bool Repeats(const Candidate& a, const Candidate& b) {
  Layout other = b.layout;
  other.zero = a.layout.zero;
  return a.layout == other && a.peak_memory_bytes == b.peak_memory_bytes &&
         Score::Rounded(a.step_seconds) == Score::Rounded(b.step_seconds);
}

// For each of their degrees, the one that holds the fewest activations.
std::vector<Layout> LeanestOf(const std::vector<Layout>& layouts) {
  const auto leanness = [](const Layout& of) {
    return std::tuple(-of.micro_batch, of.recompute, of.sequence_parallel);
  };
  std::map<Degrees, Layout> leanest;
  for (const Layout& layout : layouts) {
    Layout& kept = leanest.try_emplace(DegreesOf(layout), layout).first->second;
    if (leanness(layout) > leanness(kept)) kept = layout;
  }
  std::vector<Layout> kept;
  kept.reserve(leanest.size());
  for (auto& [degrees, layout] : leanest) kept.push_back(std::move(layout));
  return kept;
}

class LayoutSearch {
 public:
  enum class Goal : uint8_t { kBest, kAnyThatFits };

  // Borrows all but `space`.
  LayoutSearch(const Job& job, LayoutSpace space, const RuleRegistry& rules,
               const Stop& stop)
      : job_(job),
        space_(std::move(space)),
        rules_(rules),
        stop_(stop),
        budget_bytes_(static_cast<double>(MemoryBudget(job))),
        kinds_(job),
        bounds_(
            job, kinds_,
            space_.roots().size() <= kFewRoots ? kWideMargin : kNarrowMargin) {}

  absl::StatusOr<FoundLayouts> Run(Goal goal, size_t limit) && {
    goal_ = goal;
    last_work_ = goal == Goal::kBest ? kSearchWork : kMoreDevicesWork;
    for (const Layout& root :
         goal == Goal::kBest ? space_.roots() : LeanestOf(space_.roots())) {
      Push({.layout = root});
    }
    while (!queue_.empty() && found_.size() < limit) {
      RETURN_IF_ERROR(stop_.Check());
      absl::c_pop_heap(queue_, ComesLater);
      SearchNode node = std::move(queue_.back());
      queue_.pop_back();
      if (!node.score.fits()) {
        if (goal == Goal::kAnyThatFits || (!found_.empty() && found_[0].fits)) {
          break;
        }
        last_work_ = std::min(last_work_, work_ + kLeastMemoryWork);
      }
      if (node.level < Decided::kExperts ||
          !answered_.contains(DegreesOf(node.layout))) {
        RETURN_IF_ERROR(Refine(std::move(node)));
      }
    }
    absl::c_stable_sort(found_, [&](const Candidate& a, const Candidate& b) {
      return ScoreOf(a) < ScoreOf(b);
    });
    if (!found_.empty() && found_[0].fits) {
      std::erase_if(found_, [](const Candidate& of) { return !of.fits; });
    }
    return FoundLayouts{std::move(found_), cut_short_};
  }

 private:
  Score ScoreOf(const Candidate& candidate) const {
    return Score::Of(static_cast<double>(candidate.peak_memory_bytes),
                     budget_bytes_, candidate.step_seconds);
  }

  void Push(SearchNode node) {
    if (goal_ == Goal::kAnyThatFits && node.evidence != Evidence::kBound) {
      node.score.seconds = 0;
    }
    queue_.push_back(std::move(node));
    absl::c_push_heap(queue_, ComesLater);
  }

  absl::Status Refine(SearchNode node) {
    if (node.evidence == Evidence::kBound) return RefineBound(std::move(node));
    if (node.evidence == Evidence::kFirstSplit) return Split(std::move(node));
    if (node.evidence == Evidence::kEstimate) return Price(std::move(node));
    if (space_.has_several_degrees()) answered_.insert(DegreesOf(node.layout));
    Candidate& candidate = priced_[node.candidate];
    if (absl::c_none_of(found_, [&](const Candidate& earlier) {
          return Repeats(candidate, earlier);
        })) {
      found_.push_back(std::move(candidate));
    }
    return absl::OkStatus();
  }

  Score BoundOf(const Layout& layout, Decided level) {
    work_ += kWorkPerBound;
    const auto [peak_bytes, seconds] = bounds_.Of(layout, level);
    // The leanest layout is the likeliest to fit.
    return Score::Of(peak_bytes, budget_bytes_,
                     goal_ == Goal::kBest ? seconds : peak_bytes);
  }

  // Whether the work for such a layout is spent, and there is enough to answer
  // with. The last third is kept for those that cut matmuls only within nodes.
  bool MustLeave(const Layout& layout) const {
    const bool is_likely = std::max(layout.tensor, layout.expert_tensor) <=
                           job_.device.devices_per_node;
    if (work_ <= (is_likely ? last_work_ : last_work_ / 3 * 2)) return false;
    return goal_ == Goal::kAnyThatFits || any_fits_ ||
           (work_ > 2 * last_work_ && any_estimate_);
  }

  absl::Status RefineBound(SearchNode node) {
    if (MustLeave(node.layout)) {
      cut_short_ |= node.score.fits();
      return absl::OkStatus();
    }
    // Samples that were taken since may say more.
    if (const Score bound = BoundOf(node.layout, node.level);
        bound > node.score) {
      node.score = bound;
      Push(std::move(node));
      return absl::OkStatus();
    }
    if (node.level == Decided::kVirtualStages) return Split(std::move(node));
    if (const std::optional<Layout> probe =
            bounds_.ProbeFor(node.layout, node.level)) {
      if (!space_.HasLeaf(node.layout, node.level)) return absl::OkStatus();
      RETURN_IF_ERROR(Take(*probe, /*several_microbatches=*/true).status());
      Push(std::move(node));
      return absl::OkStatus();
    }
    const Decided level = Next(node.level);
    for (Layout& child : space_.Children(node.layout, node.level)) {
      const Score bound = std::max(node.score, BoundOf(child, level));
      Push({bound, std::move(child), level});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<const Sample*> Take(const Layout& layout,
                                     bool several_microbatches) {
    work_ += kWorkPerSampledLayer * (std::ssize(kinds_.layers) + 1);
    // On a huge mesh, the reshards take much longer to find.
    const Stop counted([&] {
      work_ += WorkMeter::kUnitsPerPoll;
      return stop_.Check();
    });
    ASSIGN_OR_RETURN(Sample sample,
                     SampleLayout(job_, kinds_, layout, several_microbatches,
                                  rules_, counted));
    samples_.push_back(std::move(sample));
    bounds_.Learn(layout, several_microbatches, samples_.back());
    return &samples_.back();
  }

  absl::StatusOr<const Sample*> SampleOf(Layout layout) {
    layout.virtual_stages = 1;
    layout.stage_layers.clear();
    const Sample*& sample = sampled_[layout];
    if (sample != nullptr) return sample;
    ASSIGN_OR_RETURN(sample, Take(layout, job_.Microbatches(layout) > 1));
    // ZeRO levels may come to the same, and then they share their splits.
    for (layout.zero = 0; layout.zero <= 3; ++layout.zero) {
      const auto twin = sampled_.find(layout);
      if (twin != sampled_.end() && twin->second != sample &&
          twin->second->EstimatesAlike(*sample)) {
        return sample = twin->second;
      }
    }
    return sample;
  }

  const ScoredSplit& SplitOf(const Sample& sample, const SearchNode& node) {
    const Layout& layout = node.layout;
    const std::vector<int>& given = layout.stage_layers;
    const auto [entry, is_new] =
        splits_.try_emplace({&sample, layout.virtual_stages, given});
    ScoredSplit& split = entry->second;
    if (!is_new) return split;
    Estimator estimator(kinds_, sample,
                        {static_cast<int>(job_.Microbatches(layout)),
                         layout.pipeline, layout.virtual_stages},
                        flights_, work_);
    const SplitProblem problem = {estimator, budget_bytes_};
    split = given.empty() ? FindStageLayers(problem)
            : node.evidence == Evidence::kFirstSplit
                ? ImproveSplit(problem, given)
                : ScoredSplit{given, ScoreSplit(problem, given)};
    return split;
  }

  // Gives the layout its first stage_layers, or better ones.
  absl::Status Split(SearchNode node) {
    Layout& layout = node.layout;
    ASSIGN_OR_RETURN(const Sample* const sample, SampleOf(layout));
    const ScoredSplit& split = SplitOf(*sample, node);
    any_estimate_ = true;
    any_fits_ |= split.score.fits();
    layout.stage_layers = split.stage_layers;
    const Score hope =
        Score::Of((budget_bytes_ + split.score.excess_bytes) * (1 - split.gain),
                  budget_bytes_, split.score.seconds * (1 - split.gain));
    const bool is_final = split.gain == 0;
    node.evidence = is_final ? Evidence::kEstimate : Evidence::kFirstSplit;
    node.score = is_final ? split.score : std::max(node.score, hope);
    Push(std::move(node));
    return absl::OkStatus();
  }

  absl::Status Price(SearchNode node) {
    ASSIGN_OR_RETURN(Candidate candidate,
                     PriceLayout(job_, node.layout, rules_, stop_));
    node.score = ScoreOf(candidate);
    node.evidence = Evidence::kPrice;
    node.candidate = static_cast<int>(priced_.size());
    priced_.push_back(std::move(candidate));
    Push(std::move(node));
    return absl::OkStatus();
  }

  const Job& job_;
  LayoutSpace space_;
  const RuleRegistry& rules_;
  const Stop& stop_;
  const double budget_bytes_;
  const SegmentKinds kinds_;
  Goal goal_ = Goal::kBest;
  int64_t work_ = 0;
  int64_t last_work_ = 0;

  std::deque<Sample> samples_;
  std::map<Layout, const Sample*> sampled_;
  // By sample, virtual stages, and the split that was there before.
  absl::flat_hash_map<std::tuple<const Sample*, int, std::vector<int>>,
                      ScoredSplit>
      splits_;
  LayoutBounds bounds_;
  FlightMemo flights_;
  bool any_estimate_ = false;
  bool any_fits_ = false;
  bool cut_short_ = false;

  std::vector<SearchNode> queue_;  // A heap.
  std::vector<Candidate> priced_;
  std::vector<Candidate> found_;
  std::set<Degrees> answered_;
};

}  // namespace

absl::StatusOr<FoundLayouts> SearchLayouts(const Job& job,
                                           const PartialLayout& fixed,
                                           int limit, const RuleRegistry& rules,
                                           const Stop& stop) {
  ASSIGN_OR_RETURN(LayoutSpace space, LayoutSpace::Create(job, fixed, stop));
  return LayoutSearch(job, std::move(space), rules, stop)
      .Run(LayoutSearch::Goal::kBest, limit);
}

absl::StatusOr<bool> FindsLayoutThatFits(const Job& job,
                                         const PartialLayout& fixed,
                                         const RuleRegistry& rules,
                                         const Stop& stop) {
  if (!CheckLayout(job, fixed).ok()) return false;
  absl::StatusOr<LayoutSpace> space = LayoutSpace::Create(job, fixed, stop);
  RETURN_IF_ERROR(stop.Check());
  if (!space.ok()) return false;
  ASSIGN_OR_RETURN(const FoundLayouts found,
                   LayoutSearch(job, *std::move(space), rules, stop)
                       .Run(LayoutSearch::Goal::kAnyThatFits, 1));
  return !found.candidates.empty();
}

}  // namespace shardplan
