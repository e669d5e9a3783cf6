// CHEAPEST, lists of strategies, and explanations.
#include <algorithm>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/inference/enumerate.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/inference/priced_call.h"
#include "tests/core/reshard/exhaustive_reshard.h"

namespace shardplan {
namespace {

using testing::HasSubstr;

constexpr absl::string_view kCalls[] = {
    "matmul 12x10 10x7",
    "matmul @2x3x2 int32:12x10 int32:10x7",
    "linear_v2 @1x4 12x8 8x6 6",
    "relu @2x1x2x1 8x5",
    "add_n 8x6 8x6 8x6",
    "mean @2x3 12x5 axis=[0]",
    "max @2x3 12x5 axis=[0]",
    "reshape @2x3 6x4 shape=[2,12]",
    "transpose 4x5 perm=[1,0]",
    "layer_norm 6x8 8 _",
    "embedding int64:6 10x4",
    "cross_entropy_with_softmax 6x40 int64:6x1",
    "flash_attn 2x6x4x2 2x6x2x2 2x6x2x2",
    "matmul_grad 12x10 10x7 12x7",
    "relu 0x4",
};

bool AreSame(const PricedAnswer& a, const PricedAnswer& b) {
  return Format(a.answer) == Format(b.answer) && a.reshards == b.reshards &&
         a.cost == b.cost;
}

// Every strategy's seconds, without any pruning or shared search. In REVERSE,
// of those that produce the outputs.
std::vector<double> PlainCosts(const PricedCall& priced) {
  const ProcessMesh& mesh = priced.call.mesh;
  const OpQuery& query = priced.call.query;
  const Cluster& cluster = priced.pricing.cluster;
  const Signature signature = priced.signature();
  const bool forward = query.direction == Direction::kForward;
  std::vector<double> costs;
  ForEachStrategy(signature, mesh, {}, [&](const Strategy& strategy) {
    const Answer answer = Place(signature, strategy, query.inputs);
    if (!forward && answer.outputs[0] != query.outputs[0]) return true;
    double seconds =
        KernelCost(signature, strategy.cuts, mesh, cluster).seconds();
    for (size_t i = 0; forward && i < query.inputs.size(); ++i) {
      if (query.inputs[i].absent) continue;
      seconds += PlanReshard(mesh, cluster, query.inputs[i],
                             answer.inputs[i].dist_attr)
                     .value()
                     .cost.seconds();
    }
    costs.push_back(seconds);
    return true;
  });
  std::sort(costs.begin(), costs.end());
  return costs;
}

void ExpectRankedRightly(const PricedCall& priced) {
  const std::vector<double> costs = PlainCosts(priced);
  if (costs.empty()) {
    EXPECT_TRUE(absl::IsFailedPrecondition(priced.List().status()));
    EXPECT_TRUE(
        absl::IsFailedPrecondition(priced.Choose(Policy::kCheapest).status()));
    return;
  }
  const StrategyList list = priced.List().value();
  const std::vector<PricedAnswer>& all = list.strategies;
  EXPECT_FALSE(list.truncated);
  ASSERT_EQ(all.size(), costs.size());
  for (size_t i = 0; i < all.size(); ++i) {
    ASSERT_NEAR(all[i].cost.seconds(), costs[i], 1e-12 * costs[i]);
    ASSERT_TRUE(i == 0 || all[i - 1].cost.seconds() <= all[i].cost.seconds());
  }
  EXPECT_TRUE(AreSame(priced.Choose(Policy::kCheapest).value().priced, all[0]));

  constexpr size_t kFew = 4;
  const StrategyList few = priced.List(kFew).value();
  EXPECT_EQ(few.truncated, all.size() > kFew);
  ASSERT_EQ(few.strategies.size(), std::min(kFew, all.size()));
  EXPECT_TRUE(std::equal(few.strategies.begin(), few.strategies.end(),
                         all.begin(), AreSame));

  const PricedAnswer followed =
      priced.Choose(Policy::kPropagate).value().priced;
  if (priced.call.query.direction == Direction::kReverse) return;
  EXPECT_TRUE(std::any_of(
      all.begin(), all.end(),
      [&](const PricedAnswer& listed) { return AreSame(listed, followed); }));
}

void PlaceAtRandom(const ProcessMesh& mesh, TensorSpec& tensor,
                   std::mt19937& random) {
  const ReduceSet kinds =
      random() % 2 == 0 ? ReduceSet() : ReduceSet{Reduce::kSum, Reduce::kMax};
  const std::vector<DistAttr> all = AllPlacements(mesh, tensor.rank(), kinds);
  if (!tensor.absent) tensor.dist_attr = all[random() % all.size()];
}

void ExpectRankedRightly(Direction direction) {
  constexpr int kRawTrials = 12, kTrials = 24;
  std::mt19937 random(static_cast<int>(direction));
  for (const absl::string_view text : kCalls) {
    for (int trial = 0; trial < kTrials; ++trial) {
      SCOPED_TRACE(absl::StrCat(text, ", trial ", trial));
      // From kernels that dwarf any collective to the reverse.
      const double rate = std::pow(30, 4 + trial % 4);
      ClusterSpec cluster = {.flops_per_second = rate,
                             .memory_bytes_per_second = rate};
      if (trial >= kRawTrials) {
        cluster = {.hardware = Hardware{.device = "h100",
                                        .devices_per_node = 1 + trial % 5,
                                        .memory_bytes_per_second = rate,
                                        .flops_per_second = rate,
                                        .node_bytes_per_second = 1e8,
                                        .network_bytes_per_second = 1e6}};
      }
      PricedCall priced(text, cluster);
      OpQuery& query = priced.call.query;
      if (direction == Direction::kReverse) {
        query.outputs = {
            Infer(priced.rule, priced.call.mesh, query)->outputs[0]};
        PlaceAtRandom(priced.call.mesh, query.outputs[0], random);
      }
      query.direction = direction;
      for (TensorSpec& input : query.inputs) {
        if (random() % 3 != 0) PlaceAtRandom(priced.call.mesh, input, random);
      }
      ExpectRankedRightly(priced);
    }
  }
}

TEST(RankingTest, AgreesWithPricingEveryStrategy) {
  ExpectRankedRightly(Direction::kForward);
}

TEST(RankingTest, AgreesWithPricingEveryStrategyInReverse) {
  ExpectRankedRightly(Direction::kReverse);
}

std::string Cheapest(absl::string_view call) {
  const auto chosen = PricedCall(call).Choose(Policy::kCheapest);
  return chosen.ok() ? Format(chosen->priced.answer)
                     : chosen.status().ToString();
}

TEST(CheapestTest, Answers) {
  const Case kCases[] = {
      {"keeps a row-parallel linear's cuts",
       "linear_v2 64x64[dp,tp] 64x64[tp,-] 64",
       "[dp,tp] [tp,-] [-]sum(tp) -> 64x64[dp,-]sum(tp)"},
      {"keeps the cuts that a mean's gradient may have",
       "mean_grad 8x8[dp,tp] []",
       "[dp,tp] [] -> 8x8[dp,tp] owes global_count(dp+tp)"},
      {"slices copies to share the kernel's work", "relu 64",
       "[dp+tp] -> 64[dp+tp]"},
      {"leaves a view as it is", "transpose 4x6[-,dp] perm=[1,0]",
       "[-,dp] -> 6x4[dp,-]"},
      {"does not walk a large mesh for a view",
       "transpose @2x2x2x2x2x2x2x2x2x2x2x2 4x6[-,dp] perm=[1,0]",
       "[-,dp] -> 6x4[dp,-]"},
      {"in reverse, makes a partial by the cheaper kernel",
       "matmul 8x8 8x8 <- 8x8[dp,-]sum(tp)",
       "[dp,tp] [tp,-] -> 8x8[dp,-]sum(tp)"},
      {"an output that cannot be", "softmax 8x8 <- 8x8[-,tp]",
       "FAILED_PRECONDITION: outputs[0]: got [-,tp], but no strategy of "
       "softmax produces it"},
      {"outputs that disagree", "unbind 4x8 <- 8[dp] _ 8[tp] 8[dp]",
       "FAILED_PRECONDITION: outputs[2]: got [tp], but no strategy of unbind "
       "produces it together with the outputs before it"},
      {"an unknown input size", "add 8x8 8x?",
       "INVALID_ARGUMENT: inputs[1].shape[1]: got -1, but only a known size "
       "can be priced"},
      {"an unknown result size", "nonzero 8",
       "INVALID_ARGUMENT: outputs[0].shape[0]: got -1, but only a known size "
       "can be priced; the inputs leave it open, so state this shape too"},
      {"a result size that the caller expects", "nonzero 8 => int64:3x1",
       "[-] -> int64:3x1[-,-]"},
  };
  for (const Case& c : kCases) EXPECT_EQ(Cheapest(c.call), c.want) << c.why;
}

TEST(ListStrategiesTest, StaysWithinItsLimits) {
  const PricedCall many("relu @2x2x2x2x2 8x8x8x8x8");
  const StrategyList list = many.List(kMaxStrategies.value + 1).value();
  EXPECT_EQ(list.strategies.size(), kMaxStrategies.value);
  EXPECT_TRUE(list.truncated);
  EXPECT_THAT(many.List(-1).status().ToString(),
              HasSubstr("INVALID_ARGUMENT: limit: got -1"));

  const StrategyList wide = PricedCall("unbind 3999x8x8").List().value();
  EXPECT_EQ(wide.strategies.size(), kMaxListedOperands.value / 4000);
  EXPECT_TRUE(wide.truncated);
}

TEST(ListStrategiesTest, EndsAtTheLimitOrWhenStopped) {
  PricedCall huge("relu @2x2x2x2x2x2x2x2x2x2x2x2 4096x4096");
  EXPECT_THAT(huge.List(1).status().ToString(), HasSubstr("max_strategy_work"));
  huge.pricing.stop = Stop([] { return absl::DeadlineExceededError("late"); });
  EXPECT_EQ(huge.List().status(), absl::DeadlineExceededError("late"));
}

std::string Explanation(absl::string_view call, Policy policy) {
  return PricedCall(call).Choose(policy).value().explanation;
}

// The one in docs/reference/strategies.md.
TEST(ExplainTest, SaysWhatStaysWhatMovesAndTheCost) {
  EXPECT_EQ(Explanation("matmul 4096x1024[dp,-] 1024x2048[dp,tp]",
                        Policy::kPropagate),
            "matmul is x[a b], y[b c] -> out[a c], with a=4096, b=1024 (SUM), "
            "c=2048.\n"
            "Following the given placements, dp cuts a; tp cuts c.\n"
            "Kept as given: x [dp,-].\n"
            "y moves from [dp,tp] to [-,tp], because dp cuts a instead; "
            "ALL_GATHER(dp) takes 51.9 us.\n"
            "Produced: out [dp,tp].\n"
            "In all it takes 62.7 us: 51.9 us to send 2.1 MB in 1 collective, "
            "and 10.7 us in the kernel.");
}

TEST(ExplainTest, GivesTheReason) {
  const Case kCases[] = {
      {"whole", "softmax 8x8[-,tp]", "because b must stay whole"},
      {"uneven", "mean 7[dp]", "because dp does not cut a evenly"},
      {"strided", "reshape 8x6[-,tp] shape=[48]",
       "a cut of b would be strided"},
      {"size 1", "relu 1x8[dp,-]", "its dim 0 has size 1"},
      {"avoided", "cross_entropy_with_softmax 8x8[-,tp] int64:8x1",
       "PROPAGATE keeps b whole, though CHEAPEST may cut it"},
      {"all or nothing", "linear_v2 8x8[-,tp] 8x8 8",
       "contraction would be cut, though CHEAPEST may cut it"},
      {"follower", "linear_v2 8x8 8x8 8[tp]", "it follows the other operands"},
      {"not linear", "relu 8[-]sum(dp)",
       "the op cannot take its partial SUM on dp"},
      {"half a group", "add 8[-]sum(dp) 8",
       "passes only if other operands hold it too"},
      {"a product of partials", "multiply 8[-]sum(dp) 8[-]sum(dp)",
       "passes on another operand's partial SUM on dp and cannot take both"},
      {"order", "add 8[dp+tp] 8[tp+dp]", "must order their cuts alike"},
      {"obligation", "embedding int64:4 8x2[tp,-]", "owes MASK_LOOKUP over tp"},
      {"reverse", "softmax 8x8 <- 8x8[dp,tp]",
       "out is produced as [dp,-], not [dp,tp], because b must stay whole"},
  };
  for (const Case& c : kCases) {
    EXPECT_THAT(Explanation(c.call, Policy::kPropagate),
                HasSubstr(std::string(c.want)))
        << c.why;
  }
  EXPECT_THAT(
      Explanation("linear_v2 @2 8x8[-,dp] 8x8[dp,-] 8", Policy::kCheapest),
      HasSubstr("it must count once in the SUM over dp"));
}

TEST(ExplainTest, StaysShortForManyOperands) {
  std::string call = "add_n 8x8[dp,-] 8x8[dp,-]";
  for (int i = 0; i < 500; ++i) call += " 8x8[dp,-] 8x8[-,dp]";
  const std::string text = Explanation(call, Policy::kPropagate);
  EXPECT_LT(text.size(), 2000);
  EXPECT_THAT(text, HasSubstr("492 more inputs move"));
}

}  // namespace
}  // namespace shardplan
