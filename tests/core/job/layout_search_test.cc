// The search, against pricing every layout.
#include "core/job/layout_search.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/job/accuracy.h"
#include "core/job/layout_rules.h"
#include "core/job/layout_space.h"
#include "core/job/score.h"
#include "gtest/gtest.h"
#include "tests/core/support/jobs.h"

namespace shardplan {
namespace {

constexpr size_t kLimit = 4;

std::vector<Candidate> PriceAll(const Job& job, const PartialLayout& fixed) {
  std::vector<Candidate> all;
  for (const Layout& layout : EveryLayout(job, fixed)) {
    if (WhyNotRunnable(job, layout)) continue;
    all.push_back(PriceLayout(job, layout, BuiltinRules(), Stop()).value());
  }
  return all;
}

Score ScoreOf(const Job& job, const Candidate& candidate) {
  return Score::Of(static_cast<double>(candidate.peak_memory_bytes),
                   static_cast<double>(MemoryBudget(job)),
                   candidate.step_seconds);
}

// With about this budget, and no less.
Job WithBudget(Job job, int64_t bytes) {
  job.device.memory_bytes = bytes;
  while (MemoryBudget(job) < bytes) job.device.memory_bytes += bytes / 500;
  return job;
}

// `fixed` leaves several choices of degrees.
void ExpectBestOfEachDegrees(const Job& job, const PartialLayout& fixed,
                             const std::vector<Candidate>& all) {
  std::map<Degrees, Score> by_degrees;
  for (const Candidate& candidate : all) {
    if (!Agrees(candidate.layout, fixed)) continue;
    const Score score = ScoreOf(job, candidate);
    Score& best = by_degrees.try_emplace(DegreesOf(candidate.layout), score)
                      .first->second;
    best = std::min(best, score);
  }
  std::vector<Score> want;
  want.reserve(by_degrees.size());
  for (const auto& [degrees, score] : by_degrees) want.push_back(score);
  absl::c_sort(want);
  if (want[0].fits()) std::erase_if(want, [](Score of) { return !of.fits(); });

  const std::vector<Candidate> found =
      SearchLayouts(job, fixed, kLimit, BuiltinRules(), Stop())->candidates;
  ASSERT_EQ(found.size(), std::min(want.size(), kLimit));
  for (size_t i = 0; i < found.size(); ++i) {
    SCOPED_TRACE(FullText(found[i].layout));
    EXPECT_TRUE(Agrees(found[i].layout, fixed));
    EXPECT_EQ(found[i].fits, want[i].fits());
    EXPECT_EQ(ScoreOf(job, found[i]).excess_bytes, want[i].excess_bytes);
    if (found[i].fits) {
      EXPECT_NEAR(found[i].step_seconds / want[i].seconds, 1, 1e-6);
    }
  }
}

struct Case {
  std::string model_type, trainer;
  PartialLayout fixed;  // So that there are not too many to price.
};

class BruteForceTest : public testing::TestWithParam<Case> {};

TEST_P(BruteForceTest, FindsNoneBetter) {
  const auto& [model_type, trainer, fixed] = GetParam();
  const Job job = SettleJob(SmallJob(model_type, trainer)).value();
  const std::vector<Candidate> all = PriceAll(job, fixed);
  std::vector<int64_t> peaks;
  peaks.reserve(all.size());
  for (const Candidate& of : all) peaks.push_back(of.peak_memory_bytes);
  absl::c_sort(peaks);
  for (const int64_t budget : {peaks[0] / 2, peaks[0], peaks[peaks.size() / 20],
                               peaks[peaks.size() / 4], peaks.back()}) {
    SCOPED_TRACE(budget);
    ExpectBestOfEachDegrees(WithBudget(job, budget), fixed, all);
  }
  PartialLayout more = fixed;
  more.zero = 3;
  ExpectBestOfEachDegrees(job, more, all);
  more = fixed;
  more.tensor = 1;
  ExpectBestOfEachDegrees(job, more, all);
}

INSTANTIATE_TEST_SUITE_P(
    Jobs, BruteForceTest,
    testing::Values(
        Case{"llama", "megatron", {}}, Case{"gemma2", "torchtitan", {}},
        Case{"gpt2", "shardplan", {.micro_batch = 1}},
        Case{"deepseek_v3",
             "megatron",
             {.micro_batch = 1, .recompute = LayerRecompute::kNone}}),
    [](const testing::TestParamInfo<Case>& info) {
      return info.param.model_type;
    });

TEST(LayoutSearchTest, KeepsToTheSplitsThatATrainerTakes) {
  for (const auto& [type, layers] :
       {std::pair("llama", 7.0), std::pair("qwen3", 8.0)}) {
    SCOPED_TRACE(type);
    JobQuery query = SmallJob(type, "paddleformers");
    query.model["num_hidden_layers"] = layers;
    // So large a head makes any other trainer's best split uneven.
    query.model["vocab_size"] = 128000.0;
    query.global_batch = 8;
    const Job job = SettleJob(query).value();
    const PartialLayout fixed = {
        .pipeline = 4, .virtual_stages = 2, .micro_batch = 1};
    const std::vector<Candidate> found =
        SearchLayouts(job, fixed, 1, BuiltinRules(), Stop())->candidates;
    std::vector<int> want(8, 1);
    want.back() = static_cast<int>(layers) - 7;
    EXPECT_EQ(found.at(0).layout.stage_layers, want);
    EXPECT_EQ(WhyNotRunnable(job, found[0].layout), std::nullopt);
  }
}

TEST(LayoutSearchTest, FindsNoneBetterForPaddleFormers) {
  for (const char* type : {"llama", "qwen3"}) {
    SCOPED_TRACE(type);
    JobQuery query = SmallJob(type, "paddleformers");
    query.model["num_hidden_layers"] = 4.0;
    query.model["vocab_size"] = 32000.0;
    const Job job = SettleJob(query).value();
    ExpectBestOfEachDegrees(job, {}, PriceAll(job, {}));
  }
}

// These have too many splits for the search to try them all.
TEST(LayoutSearchTest, MovesLayersToTheBestSplit) {
  JobQuery query = SmallJob("llama");
  query.model["num_hidden_layers"] = 15.0;
  query.model["vocab_size"] = 128000.0;
  query.global_batch = 8;
  const Job job = SettleJob(query).value();
  const PartialLayout fixed = {.pipeline = 4,
                               .virtual_stages = 1,
                               .micro_batch = 2,
                               .zero = 1,
                               .recompute = LayerRecompute::kNone};
  std::vector<Candidate> all = PriceAll(job, fixed);
  ASSERT_GT(all.size(), 500);
  const int64_t least = std::ranges::min(all, {}, &Candidate::peak_memory_bytes)
                            .peak_memory_bytes;
  for (const int64_t budget : {least, least * 9 / 8, 4 * least}) {
    const Job tight = WithBudget(job, budget);
    const auto score = [&](const Candidate& of) { return ScoreOf(tight, of); };
    const Candidate found =
        SearchLayouts(tight, fixed, 1, BuiltinRules(), Stop())->candidates[0];
    EXPECT_TRUE(found.fits);
    EXPECT_NEAR(
        found.step_seconds / std::ranges::min(all, {}, score).step_seconds, 1,
        1e-6);
  }
}

TEST(LayoutSearchTest, OneChoiceOfDegreesGivesItsOtherLayouts) {
  const Job job = SettleJob(SmallJob("llama")).value();
  const PartialLayout fixed = {.data = 4};
  std::vector<Candidate> all = PriceAll(job, fixed);
  std::ranges::sort(all, {}, &Candidate::step_seconds);
  const std::vector<Candidate> found =
      SearchLayouts(job, fixed, 3, BuiltinRules(), Stop())->candidates;
  ASSERT_EQ(found.size(), 3);
  for (size_t i = 0; i < found.size(); ++i) {
    EXPECT_NEAR(found[i].step_seconds / all[i].step_seconds, 1, 1e-6);
  }
}

TEST(LayoutSearchTest, LeavesOutZeroLevelsThatChangeNothing) {
  const Job job = SettleJob(SmallJob("llama", "shardplan")).value();
  const std::vector<Candidate> found =
      SearchLayouts(job,
                    {.tensor = 2,
                     .pipeline = 2,
                     .virtual_stages = 1,
                     .micro_batch = 1,
                     .sequence_parallel = true,
                     .recompute = LayerRecompute::kNone},
                    5, BuiltinRules(), Stop())
          ->candidates;
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].layout.zero, 0);
}

TEST(LayoutSearchTest, EndsWhenItIsStopped) {
  const Job job = SettleJob(SmallJob("llama")).value();
  int all_polls = 0;
  ASSERT_TRUE(SearchLayouts(job, {}, 1, BuiltinRules(), Stop([&] {
                              ++all_polls;
                              return absl::OkStatus();
                            }))
                  .ok());
  for (const int last : {1, all_polls / 2, all_polls}) {
    int polls = 0;
    const Stop stop([&] {
      return ++polls >= last ? absl::CancelledError() : absl::OkStatus();
    });
    EXPECT_TRUE(absl::IsCancelled(
        SearchLayouts(job, {}, 1, BuiltinRules(), stop).status()));
    EXPECT_EQ(polls, last);
  }
}

}  // namespace
}  // namespace shardplan
