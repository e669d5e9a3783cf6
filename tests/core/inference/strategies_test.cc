// Which strategies there are, and what their kernels cost.
#include <set>
#include <string>
#include <vector>

#include "core/inference/enumerate.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/inference/priced_call.h"

namespace shardplan {
namespace {

using testing::Contains;
using testing::ElementsAre;

std::vector<std::string> Enumerate(absl::string_view text,
                                   const StrategyOptions& options = {}) {
  const PricedCall priced(text);
  const Signature signature = priced.signature();
  std::vector<std::string> answers;
  EXPECT_TRUE(ForEachStrategy(
      signature, priced.call.mesh, options, [&](const Strategy& strategy) {
        answers.push_back(
            Format(Place(signature, strategy, priced.call.query.inputs)));
        return true;
      }));
  return answers;
}

TEST(EnumerateTest, GivesAMeshDimToEachFactorAndEachKeptPartial) {
  EXPECT_THAT(
      Enumerate("matmul @2 4x6 6x8"),
      ElementsAre(
          "[-,-] [-,-] -> 4x8[-,-]", "[-,-]sum(dp) [-,-] -> 4x8[-,-]sum(dp)",
          "[-,-]avg(dp) [-,-] -> 4x8[-,-]avg(dp)",
          "[-,-] [-,-]sum(dp) -> 4x8[-,-]sum(dp)",
          "[-,-] [-,-]avg(dp) -> 4x8[-,-]avg(dp)", "[dp,-] [-,-] -> 4x8[dp,-]",
          "[-,-] [-,dp] -> 4x8[-,dp]", "[-,dp] [dp,-] -> 4x8[-,-]sum(dp)"));
}

TEST(EnumerateTest, VisitsEachStrategyOnce) {
  const struct {
    absl::string_view why, call;
    size_t count;
  } kCases[] = {
      {"none, two single cuts and both orders", "relu 5", 5},
      {"a whole factor is never cut", "softmax 5", 1},
      {"60 + 3*12*5 + 3*3*25 + 125", "matmul @2x4x8 4x6 6x8", 590},
      {"integers hold no AVG", "add @2 int32:[] int32:[]", 2},
      {"bools hold all else", "transpose @2 bool:[] perm=[]", 7},
      {"converting integers keeps no partial", "sum @2 int32:[] dtype=float32",
       1},
      {"only SUM and AVG mix: 1 + 2*5 + 4 + 3", "transpose [] perm=[]", 18},
      {"MAX: 4 of partials, each cut alone or with one, and 2 nested", "max 6",
       10},
      {"a maximum takes no cut that leaves a shard empty", "max @4 6", 2},
      {"an even factor takes no cut that does not divide it", "mean @4 7", 3},
  };
  for (const auto& c : kCases) {
    const std::vector<std::string> answers = Enumerate(c.call);
    EXPECT_EQ(answers.size(), c.count) << c.why;
    EXPECT_EQ(std::set(answers.begin(), answers.end()).size(), c.count)
        << c.why;
  }
}

TEST(EnumerateTest, CutsAMinorFactorOnlyBehindAFullyCutOne) {
  EXPECT_THAT(Enumerate("flatten @2x3 2x6 start_axis=0", {.kept_kinds = {}}),
              ElementsAre("[-,-] -> 12[-]", "[dp,-] -> 12[dp]",
                          "[dp,tp] -> 12[dp+tp]"));
}

TEST(EnumerateTest, HonoursItsOptions) {
  EXPECT_THAT(
      Enumerate("scale 4", {.mesh_dims = {1}, .kept_kinds = {Reduce::kSum}}),
      ElementsAre("[-] -> 4[-]", "[-]sum(tp) -> 4[-]sum(tp)", "[tp] -> 4[tp]"));
  StrategyOptions keep_dp;
  keep_dp.explore = [](const Strategy&, FactorId, MeshDimSet unused) {
    return unused.contains(0);
  };
  EXPECT_THAT(Enumerate("relu 4", keep_dp),
              ElementsAre("[-] -> 4[-]", "[tp] -> 4[tp]"));
}

TEST(EnumerateTest, IncludesWhatPropagationAvoids) {
  const Case kCases[] = {
      {"vocabulary-parallel cross entropy",
       "cross_entropy_with_softmax 8x16 int64:8x1",
       "[dp,tp] [dp,-] -> 8x16[dp,tp] 8x1[dp,-] owes kernel_communicates(tp)"},
      {"row-parallel linear", "linear_v2 8x4 4x6 6",
       "[dp,tp] [tp,-] [-]sum(tp) -> 8x6[dp,-]sum(tp)"},
      {"query positions", "flash_attn @2 1x8x1x4 1x8x1x4 1x8x1x4",
       "[-,dp,-,-] [-,-,-,-] [-,-,-,-] -> 1x8x1x4[-,dp,-,-] _ 1x1x8[-,-,dp] "
       "int64:2[-]"},
      {"rotary positions",
       "fused_rotary_position_embedding @2 1x8x1x4 _ _ 8x4 8x4",
       "[-,dp,-,-] _ _ [dp,-] [dp,-] -> 1x8x1x4[-,dp,-,-] _ _"},
      {"convolution groups", "conv2d @2 1x4x3x3 6x2x1x1 groups=2",
       "[-,dp,-,-] [dp,-,-,-] -> 1x6x3x3[-,dp,-,-] owes local_shape(dp)"},
  };
  for (const Case& c : kCases) {
    EXPECT_THAT(Enumerate(c.call), Contains(std::string(c.want))) << c.why;
  }
  EXPECT_EQ(
      Enumerate("flash_attn @2 1x8x1x4 1x8x1x4 1x8x1x4 causal=true").size(), 1);
}

// At one a second, with the other rate too high to matter.
double Flops(absl::string_view call) {
  return PricedCall(call,
                    {.flops_per_second = 1, .memory_bytes_per_second = 1e30})
      .Choose(Policy::kPropagate)
      .value()
      .priced.cost.compute_seconds;
}
double Bytes(absl::string_view call) {
  return PricedCall(call,
                    {.flops_per_second = 1e30, .memory_bytes_per_second = 1})
      .Choose(Policy::kPropagate)
      .value()
      .priced.cost.compute_seconds;
}

struct Amount {
  absl::string_view call;
  double want;
};

TEST(KernelCostTest, CountsLocalFlops) {
  const Amount kCases[] = {
      {"matmul 3x5x7[-,dp,-] 7x11[-,tp]", 2 * 3 * 3 * 7 * 6},
      {"matmul_grad 5x7 7x11 5x11", 4 * 5 * 7 * 11},
      {"bmm 2x5x7 2x7x3", 2 * 2 * 5 * 7 * 3},
      {"einsum 5x7 7x3 equation=ik,kj->ij", 2 * 5 * 7 * 3},
      {"linear_v2_grad 5x7 7x3 3 5x3", 4 * 5 * 7 * 3},
      {"fused_linear_param_grad_add 5x7 5x3", 2 * 5 * 7 * 3},
      {"conv2d 2x4x5x5 6x2x3x3 groups=2", 2 * 2 * (6 * 2 * 3 * 3) * 3 * 3},
      {"conv2d_transpose 2x4x5x5 4x6x3x3", 2 * 2 * (4 * 6 * 3 * 3) * 5 * 5},
      {"flash_attn 2x3x4x8[dp,-,tp,-] 2x5x2x8 2x5x2x8", 4 * 3 * 5 * 2 * 8},
      {"flash_attn_grad 1x3x4x8 1x5x4x8 1x5x4x8 1x3x4x8 1x4x3 int64:2 _ "
       "1x3x4x8",
       8 * 3 * 5 * 4 * 8},
      {"softmax 64x64", 0},
  };
  for (const Amount& c : kCases)
    EXPECT_NEAR(Flops(c.call), c.want, 1e-9) << c.call;
}

TEST(KernelCostTest, CountsLocalBytes) {
  const Amount kCases[] = {
      {"relu bfloat16:5x7[dp,tp]", 2 * 2 * 3 * 4},
      {"add 5x7 7", 4 * (35 + 7 + 35)},
      {"sum_grad 5x7 []", 4 * (35 + 1 + 35)},
      {"full_like 5x7 value=1", 4 * (35 + 35)},
      {"reshape 4x6 shape=[24]", 0},
      {"reshape_grad 4x6 24", 0},
      {"flatten 4x6", 0},
      {"squeeze_grad 4x1 4", 0},
      {"unsqueeze 4 axis=[0]", 0},
      {"transpose_grad 4x6 perm=[1,0]", 0},
      {"expand 1x6 shape=[4,6]", 0},
      {"expand_grad 1x6 4x6", 4 * (6 + 24 + 6)},
  };
  for (const Amount& c : kCases) EXPECT_EQ(Bytes(c.call), c.want) << c.call;
}

TEST(KernelCostTest, CrossEntropyReducesItsLossThreeTimes) {
  const PricedAnswer forward =
      PricedCall(
          "c_softmax_with_cross_entropy @2x4 8x16[dp,tp] int64:8x1[dp,-]")
          .Choose(Policy::kPropagate)
          .value()
          .priced;
  EXPECT_EQ(forward.cost.collectives, 3);
  EXPECT_EQ(forward.cost.bytes_sent, 3 * (2 * 16 * 3 / 4.0));
  ASSERT_EQ(forward.obligation_costs.size(), 1);
  EXPECT_EQ(forward.obligation_costs[0].seconds(),
            forward.cost.communication_seconds);

  const PricedAnswer backward = PricedCall(
                                    "c_softmax_with_cross_entropy_grad @2x4 "
                                    "8x16[dp,tp] int64:8x1[dp,-] 8x1[dp,-]")
                                    .Choose(Policy::kPropagate)
                                    .value()
                                    .priced;
  EXPECT_EQ(backward.answer.obligations.size(), 1);
  EXPECT_EQ(backward.cost.collectives, 0);
}

}  // namespace
}  // namespace shardplan
