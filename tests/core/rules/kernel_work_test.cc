// What kernels declare of their flops, their exchanges and their scratch.
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/cost/kernel_cost.h"
#include "core/inference/enumerate.h"
#include "core/rules/rule_book.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

using testing::ElementsAre;

// One call, propagated for a caller that can meet every obligation.
struct Kernel {
  explicit Kernel(absl::string_view text) : call(ParseCall(text)) {
    RuleBook rules(BuiltinRules());
    rules.Allow(ObligationKind::kBalanceQueries);
    rules.Allow(ObligationKind::kRouteTokens);
    signature = ApplyRule(*rules.Find(call.op).value(), call.query.inputs, {},
                          call.query.attrs)
                    .value();
    strategy =
        Propagate(signature, call.mesh, Direction::kForward, call.query.inputs);
  }

  std::string Placed(const Strategy& how) const {
    return Format(Place(signature, how, call.query.inputs));
  }
  double Flops() const {
    const ClusterSpec spec = {.flops_per_second = 1,
                              .memory_bytes_per_second = 1e30};
    return KernelCost(signature, strategy.cuts, call.mesh,
                      Cluster::Create(call.mesh, spec).value())
        .compute_seconds;
  }
  double Scratch() const {
    return ScratchBytes(signature, strategy.cuts, call.mesh);
  }
  std::vector<std::string> Exchanges() const {
    const auto sized = ExchangesOf(signature, strategy.cuts, call.mesh);
    std::vector<std::string> texts;
    texts.reserve(sized.size());
    for (const SizedExchange& exchange : sized) {
      texts.push_back(absl::StrCat(StepKindName(exchange.kind), " ",
                                   exchange.what, " ", exchange.local_bytes));
    }
    return texts;
  }

  ParsedCall call;
  Signature signature;
  Strategy strategy;
};

struct Amount {
  absl::string_view why, call;
  double want;
};

constexpr absl::string_view kCutSequence =
    "flash_attn @2 1x8x2x3[-,dp,-,-] 1x8x1x3 1x8x1x3 causal=true";
constexpr absl::string_view kCutExperts =
    "moe_experts @2 8x6[dp,-] 4x6x10[dp,-,-] 4x5x6 8x2 8x2";

TEST(KernelWorkTest, PlacesWhatOnlySomeCallersCanRun) {
  const Case kCases[] = {
      {"causal queries are cut", kCutSequence,
       "[-,dp,-,-] [-,-,-,-] [-,-,-,-] -> 1x8x2x3[-,dp,-,-] _ 1x2x8[-,-,dp] "
       "int64:2[-] owes balance_queries(dp)"},
      {"only into equal halves",
       "flash_attn @2 1x6x1x3[-,dp,-,-] 1x6x1x3 1x6x1x3 causal=true",
       "[-,-,-,-] [-,-,-,-] [-,-,-,-] -> 1x6x1x3[-,-,-,-] _ 1x1x6[-,-,-] "
       "int64:2[-]"},
      {"and only if they are as many as the keys",
       "flash_attn @2 1x4x1x3[-,dp,-,-] 1x8x1x3 1x8x1x3 causal=true",
       "[-,-,-,-] [-,-,-,-] [-,-,-,-] -> 1x4x1x3[-,-,-,-] _ 1x1x4[-,-,-] "
       "int64:2[-]"},
      {"tokens and experts share a mesh dim", kCutExperts,
       "[dp,-] [dp,-,-] [dp,-,-] [dp,-] [dp,-] -> 8x6[dp,-] 4x8x5[dp,-,-] owes "
       "mask_lookup(dp) owes route_tokens(dp)"},
      {"beside mesh dims of their own",
       "moe_experts @2x2x2 8x6[dp+tp,-] 4x6x10[cp+dp,-,-] 4x5x6 8x2 8x2",
       "[dp+tp,-] [cp+dp,-,-] [cp+dp,-,-] [dp+tp,-] [dp+tp,-] -> "
       "8x6[dp+tp,-]sum(cp) 4x8x5[cp+dp,tp,-] owes mask_lookup(dp+cp) owes "
       "route_tokens(dp)"},
  };
  for (const Case& c : kCases) {
    const Kernel kernel(c.call);
    EXPECT_EQ(kernel.Placed(kernel.strategy), c.want) << c.why;
    EXPECT_THAT(
        Ask(c.call),
        testing::Not(testing::ContainsRegex("balance_queries|route_tokens")));
  }
}

TEST(KernelWorkTest, TokensAndExpertsAreCutInEveryPairOfWays) {
  const Kernel kernel("moe_experts 8x6 4x6x10 4x5x6 8x2 8x2");
  std::multiset<std::string> answers;
  ForEachStrategy(kernel.signature, kernel.call.mesh, {},
                  [&](const Strategy& strategy) {
                    answers.insert(kernel.Placed(strategy));
                    return true;
                  });
  // Each has no cut, either mesh dim, or both in either order.
  EXPECT_EQ(answers.size(), 5 * 5);
  for (const std::string& answer : answers) EXPECT_EQ(answers.count(answer), 1);
}

TEST(KernelWorkTest, CountsFlops) {
  const Amount kCases[] = {
      {"a causal mask spares half",
       "flash_attn 1x8x2x3 1x8x1x3 1x8x1x3 causal=true", 4 * 2 * 3 * 32},
      {"which a cut sequence shares evenly", kCutSequence, 4 * 2 * 3 * 16},
      {"in the gradient too",
       "scaled_dot_product_attention_grad 1x1x8x3 1x1x8x3 1x1x8x3 _ 1x1x8x3 _ "
       "1x1x8x3 causal=true",
       8 * 3 * 32},
      {"the last queries see nearly all keys",
       "flash_attn 1x2x1x3 1x8x1x3 1x8x1x3 causal=true", 4 * 3 * (16 - 2)},
      {"and the first nearly none",
       "scaled_dot_product_attention 1x1x2x3 1x1x8x3 1x1x8x3 causal=true",
       4 * 3 * 2},
      {"a window spares the triangle of older keys",
       "flash_attn 1x8x1x3 1x8x1x3 1x8x1x3 causal=true window=2",
       4 * 3 * (32 - 18)},
      {"one that holds all keys spares no more",
       "flash_attn 1x8x1x3 1x8x1x3 1x8x1x3 causal=true window=9", 4 * 3 * 32},
      {"each of the last queries sees a whole window",
       "flash_attn 1x2x1x3 1x8x1x3 1x8x1x3 causal=true window=4", 4 * 3 * 8},
      {"narrower values make the second matmul smaller",
       "flash_attn 1x8x1x4 1x8x1x4 1x8x1x2", 2 * (4 + 2) * 64},
      {"half of the 16 routes arrive", kCutExperts, 2 * 16 * 6 * 8},
      {"a fused head is one matmul", "linear_cross_entropy 4x6 8x6 4x1",
       2 * 4 * 6 * 8},
      {"and its gradient two", "linear_cross_entropy_grad 4x6 8x6 4x1 4x1 4x1",
       4 * 4 * 6 * 8},
  };
  for (const Amount& c : kCases) {
    EXPECT_DOUBLE_EQ(Kernel(c.call).Flops(), c.want) << c.why;
  }
}

TEST(KernelWorkTest, ListsExchangesInOrder) {
  EXPECT_THAT(Kernel("c_softmax_with_cross_entropy 4x8[dp,tp] 4x1").Exchanges(),
              ElementsAre("ALL_REDUCE maximum 8", "ALL_REDUCE sum 8",
                          "ALL_REDUCE picked 8"));
  // Two of a process's four queries, in two heads of width 3.
  EXPECT_THAT(
      Kernel(kCutSequence).Exchanges(),
      ElementsAre("PERMUTE q 48", "PERMUTE out 48", "PERMUTE softmax_lse 16"));
  // Its four tokens have eight routes, each with six features.
  EXPECT_THAT(Kernel(kCutExperts).Exchanges(),
              ElementsAre("ALL_GATHER counts 32", "ALL_TO_ALL x 192",
                          "ALL_TO_ALL y 192"));
  EXPECT_THAT(
      Kernel("moe_experts 8x6[dp,-] 4x6x10[tp,-,-] 4x5x6 8x2 8x2").Exchanges(),
      ElementsAre());
}

TEST(KernelWorkTest, CountsScratch) {
  const Amount kCases[] = {
      {"flash attention reads grouped heads in place",
       "flash_attn 1x8x4x3 1x8x2x3 1x8x2x3", 0},
      {"but its gradient repeats them, beside q's sum",
       "flash_attn_grad bfloat16:1x8x4x3 bfloat16:1x8x2x3 bfloat16:1x8x2x3 "
       "1x8x4x3 1x4x8 2 _ 1x8x4x3",
       (2 + 2 + 4) * 8 * 4 * 3},
      {"float32 repeats them on the way forward",
       "scaled_dot_product_attention 1x4x8x3[-,dp,-,-] 1x2x8x3 1x2x8x5",
       4 * 2 * 8 * (3 + 5)},
      {"unless there are no groups",
       "scaled_dot_product_attention 1x4x8x3 1x4x8x3 1x4x8x3", 0},
      {"swapped halves come and go", kCutSequence, 2 * (48 + 48 + 16)},
      {"sorted routes, one expert's four rows, and rows on their way",
       kCutExperts, 16 * 16 + 4 * 4 * (3 * 6 + 2 * 5) + 2 * 192},
      {"an eighth of a process's logits",
       "linear_cross_entropy 32x6[dp,-] 10x6[tp,-] 32x1", 8 * 2 * 5},
      {"or the share that chunks gives, in the gradient too",
       "linear_cross_entropy_grad 32x6 10x6 32x1 32x1 32x1 chunks=2",
       8 * 16 * 10},
  };
  for (const Amount& c : kCases) {
    EXPECT_EQ(Kernel(c.call).Scratch(), c.want) << c.why;
  }
}

}  // namespace
}  // namespace shardplan
