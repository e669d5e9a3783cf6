// Compares the search with trying every plan, on seeded random graphs.
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/search/exhaustive.h"
#include "tests/core/search/random_model.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

using ::testing::DoubleNear;
using ::testing::HasSubstr;

constexpr double kMostPlans = 300'000;
constexpr double kRounding = 1e-8;

void ExpectOptimal(Model model, int64_t budget, double seconds) {
  SCOPED_TRACE(absl::StrCat("budget ", budget));
  model.cluster.memory_bytes = budget;
  for (const double gap : {0.0, 0.3}) {
    model.query.relative_gap = gap;
    const absl::StatusOr<Plan> plan = model.Try();
    ASSERT_EQ(plan.status(), absl::OkStatus());
    const double bound = plan->lower_bound_seconds.value();
    EXPECT_LE(bound, seconds * (1 + kRounding));
    EXPECT_GE(plan->seconds(), seconds * (1 - kRounding));
    EXPECT_LE(plan->seconds(), bound * (1 + gap + kRounding));
    EXPECT_FALSE(plan->gap_missed);
    EXPECT_TRUE(budget == 0 || plan->peak_memory_bytes <= budget);
  }
}

void ExpectAgreement(Model model, const Optima& optima) {
  if (optima.frontier.empty()) {
    EXPECT_THAT(model.Try().status().message(), HasSubstr("no strategy"));
    return;
  }
  const double least = optima.frontier.back().seconds;
  EXPECT_THAT(optima.least_seconds, DoubleNear(least, least * kRounding));
  ExpectOptimal(model, /*budget=*/0, least);
  for (size_t i = 0; i < optima.frontier.size(); ++i) {
    const auto [peak, seconds] = optima.frontier[i];
    ExpectOptimal(model, peak, seconds);
    if (i > 0) ExpectOptimal(model, peak - 1, optima.frontier[i - 1].seconds);
  }

  const int64_t least_bytes = optima.frontier[0].peak_bytes;
  model.cluster.memory_bytes = least_bytes - 1;
  EXPECT_THAT(model.Try().status().message(),
              HasSubstr(absl::StrCat("reached is ", least_bytes, " bytes")));
  model.cluster.memory_bytes = 0;
  model.query.policy = Policy::kPropagate;
  EXPECT_GE(model.Try().value().seconds(), least * (1 - kRounding));
}

// On slow links and on quick ones, where `kind` must pay.
void ExpectAgreementOwing(ObligationKind kind, Model model) {
  for (const double bytes_per_second : {1e2, 3e3, 1e5}) {
    SCOPED_TRACE(absl::StrCat("links of ", bytes_per_second));
    model.cluster.links.assign(model.mesh.size(), {bytes_per_second, 1e-3});
    model.allowed = {};
    const double without = model.Try().value().seconds();
    model.allowed = {kind};
    const std::optional<Optima> optima = SearchExhaustively(model, kMostPlans);
    ASSERT_TRUE(optima.has_value());
    ExpectAgreement(model, *optima);
    if (bytes_per_second == 1e5) {
      EXPECT_LT(optima->least_seconds, 0.99 * without);
    }
  }
}

TEST(ExchangeOptimalityTest, ContextParallel) {
  Model model;
  model.Parameter("q", {1, 8, 3, 2})
      .Parameter("kv", {1, 8, 1, 2})
      .Node("out = flash_attn(q, kv, kv)", {{"causal", true}})
      .TrainOn("out");
  ExpectAgreementOwing(ObligationKind::kBalanceQueries, model);
}

TEST(ExchangeOptimalityTest, ExpertParallel) {
  Model model;
  model.Parameter("x", {8, 4})
      .Parameter("experts", {4, 4, 4})
      .Input("ids", {8, 1}, DType::kInt64)
      .Input("weights", {8, 1})
      .Node("y = moe_experts(x, experts, experts, ids, weights)")
      .TrainOn("y");
  ExpectAgreementOwing(ObligationKind::kRouteTokens, model);
}

class OptimalityTest : public ::testing::TestWithParam<Family> {};

TEST_P(OptimalityTest, AgreesWithExhaustiveSearch) {
  const Family& family = GetParam();
  int with_tradeoffs = 0;
  for (int seed = 0, graphs = 0; graphs < family.graphs; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const Model model = RandomModel(family, seed).Make();
    const std::optional<Optima> optima = SearchExhaustively(model, kMostPlans);
    if (!optima) continue;
    ++graphs;
    with_tradeoffs += static_cast<int>(optima->frontier.size() > 1);
    ExpectAgreement(model, *optima);
  }
  EXPECT_GE(with_tradeoffs, family.graphs / 5);
}

INSTANTIATE_TEST_SUITE_P(
    RandomGraphs, OptimalityTest,
    ::testing::Values(
        Family{"Forward1D", {3}, false, 6, 60},
        Family{"Forward2D", {2, 3}, false, 3, 40},
        Family{"Training1D", {2}, true, 4, 60},
        Family{"Training2D", {2, 2}, true, 2, 30},
        Family{"ManyReaders", {2}, false, 8, 40, true},
        Family{"ManyReadersTraining", {3}, true, 5, 20, true},
        Family{"Precision", {2}, true, 3, 20, false, kPrecision},
        Family{"Accumulation", {2}, true, 3, 25, false, kAccumulation},
        Family{"Accumulation2D", {2, 2}, true, 1, 10, false, kAccumulation},
        Family{"Recomputation", {2}, true, 4, 30, false, kRecomputation},
        Family{"Overlap", {2}, true, 4, 25, false, kOverlap},
        Family{"OutputGradients", {2}, true, 4, 20, false, kOutputGradients},
        Family{"AllFeatures", {2}, true, 3, 30, false, kAllFeatures}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace shardplan
