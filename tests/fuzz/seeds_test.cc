// Keeps the fuzz targets working between their runs.
#include <set>
#include <string>

#include "gtest/gtest.h"
#include "tests/fuzz/target.h"

namespace shardplan::fuzz {
namespace {

void ExpectSeedsAccepted(const Target& target, double least_share = 1) {
  const Texts seeds = target.seeds();
  ASSERT_FALSE(seeds.empty());
  double accepted = 0;
  for (const std::string& seed : seeds) accepted += target.run(seed) ? 1 : 0;
  EXPECT_GE(accepted / seeds.size(), least_share);
  EXPECT_FALSE(target.run("\x01\xff("));
}

TEST(FuzzSeedsTest, CliText) { ExpectSeedsAccepted(kCliText); }
TEST(FuzzSeedsTest, PlanJob) { ExpectSeedsAccepted(kPlanJob); }
TEST(FuzzSeedsTest, RuleText) { ExpectSeedsAccepted(kRuleText); }
TEST(FuzzSeedsTest, TensorCalls) { ExpectSeedsAccepted(kTensorCalls); }

// Some ops have results of unknown size, which cannot be priced.
TEST(FuzzSeedsTest, OpCalls) { ExpectSeedsAccepted(kOpCalls, 0.9); }
TEST(FuzzSeedsTest, PlanGraph) { ExpectSeedsAccepted(kPlanGraph, 0.8); }

TEST(FuzzMutatorTest, MakesManyRequestsThatAreStillValid) {
  constexpr uint32_t kTries = 500;
  const Texts seeds = kTensorCalls.seeds();
  const Texts words = kTensorCalls.words();
  std::set<std::string> valid(seeds.begin(), seeds.end());
  for (uint32_t i = 0; i < kTries; ++i) {
    std::string input = seeds[i % seeds.size()];
    ASSERT_TRUE(kTensorCalls.mutate(
        input, {i, seeds[0], words, [](std::string& text) { text += '+'; }}));
    if (kTensorCalls.run(input)) valid.insert(input);
  }
  EXPECT_GT(valid.size() - seeds.size(), kTries / 5);
}

}  // namespace
}  // namespace shardplan::fuzz
