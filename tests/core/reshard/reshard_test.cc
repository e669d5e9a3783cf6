#include "core/reshard/reshard.h"

#include <limits>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "core/placement/text.h"
#include "core/reshard/reshard_table.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

using testing::HasSubstr;

struct Move {
  Shape mesh;
  absl::string_view tensor;
  absl::string_view target;  // Without its shape.
  ClusterSpec cluster;
};

absl::StatusOr<Reshard> Plan(const Move& move, const Stop& stop = {}) {
  const ProcessMesh mesh = ProcessMesh::Create(move.mesh).value();
  const TensorSpec tensor = ParseTensor(move.tensor);
  const std::string target =
      absl::StrCat(absl::StrJoin(tensor.shape, "x"), move.target);
  return PlanReshard(mesh, Cluster::Create(mesh, move.cluster).value(), tensor,
                     ParseTensor(target).dist_attr, stop);
}

std::string Steps(const Move& move) {
  const absl::StatusOr<Reshard> reshard = Plan(move);
  if (!reshard.ok()) return reshard.status().ToString();
  const PlacementText text = MeshText(move.mesh.size());
  std::vector<std::string> steps;
  for (const ReshardStep& step : reshard->steps) {
    steps.push_back(absl::StrCat(StepKindName(step.kind), "(",
                                 text.Format(step.mesh_dims), ")"));
  }
  return absl::StrJoin(steps, " ");
}

TEST(PlanReshardTest, FindsTheSteps) {
  const ClusterSpec slow_dp = {.links = {{1e9, 0}, {100e9, 0}}};
  const ClusterSpec no_latency = {.links = {{1e9, 0}, {1e9, 0}}};
  const struct {
    absl::string_view why;
    Move move;
    absl::string_view want;
  } kCases[] = {
      {"nothing to do", {{4}, "8x8[dp,-]", "[dp,-]"}, ""},
      {"a cut moves without a gather",
       {{4}, "8x8[dp,-]", "[-,dp]"},
       "ALL_TO_ALL(dp)"},
      {"slices before it reduces",
       {{2, 4}, "8x8[-,-]sum(dp)", "[tp,-]"},
       "SLICE(tp) ALL_REDUCE(dp)"},
      {"the slow link gets the smaller part",
       {{2, 4}, "64[-]sum(dp)sum(tp)", "[-]", slow_dp},
       "REDUCE_SCATTER(tp) ALL_REDUCE(dp) ALL_GATHER(tp)"},
      {"equal costs go to fewer steps",
       {{3, 7}, "21[dp+tp]", "[-]", no_latency},
       "ALL_GATHER(dp+tp)"},
      {"equal chunks change owners",
       {{2, 4}, "8[dp+tp]", "[tp+dp]"},
       "PERMUTE(dp+tp)"},
      {"unequal chunks do not",
       {{2, 4}, "10[dp+tp]", "[tp+dp]"},
       "ALL_GATHER(dp+tp) SLICE(tp+dp)"},
      {"a kind changes through copies",
       {{4}, "[]max(dp)", "[]sum(dp)"},
       "ALL_REDUCE(dp) MAKE_PARTIAL(dp)"},
      {"a partial made on the way saves a latency",
       {{2, 2, 2}, "8[-]sum(dp)sum(cp)", "[dp+tp+cp]"},
       "MAKE_PARTIAL(tp) REDUCE_SCATTER(dp+tp+cp)"},
      {"mesh dims of size 1 ride along",
       {{1, 4, 1, 2, 1}, "8x8[dp+tp+cp,ep]", "[dp,ep]"},
       "ALL_GATHER(tp+cp)"},
      {"slices need no search on any mesh",
       {Shape(12, 2), "8x8[dp,-]", "[dp+tp,cp]"},
       "SLICE(tp) SLICE(cp)"},
  };
  for (const auto& c : kCases) EXPECT_EQ(Steps(c.move), c.want) << c.why;
}

// The one in docs/reference/cost-model.md.
TEST(PlanReshardTest, PricesTheWorkedExample) {
  const Move move = {{4, 8},
                     "bfloat16:8192x4096[-,-]sum(dp)sum(tp)",
                     "[-,-]",
                     {.links = {{25e9, 10e-6}, {200e9, 2e-6}}}};
  EXPECT_EQ(Steps(move), "REDUCE_SCATTER(tp) ALL_REDUCE(dp) ALL_GATHER(tp)");
  const Reshard reshard = Plan(move).value();
  const double bytes[] = {58'720'256, 12'582'912, 58'720'256};
  const double microseconds[] = {295.6, 513.3, 295.6};
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(reshard.steps.at(i).cost.bytes_sent, bytes[i]);
    EXPECT_NEAR(reshard.steps.at(i).cost.seconds() * 1e6, microseconds[i],
                0.05);
  }
  EXPECT_NEAR(reshard.cost.seconds() * 1e6, 1104.5, 0.05);
  EXPECT_EQ(reshard.cost.collectives, 3);
}

TEST(PlanReshardTest, FiveMeshDimsAndRankSixAreWithinTheLimit) {
  const ClusterSpec uneven_links = {
      .links = {
          {25e9, 1e-5}, {1e11, 3e-6}, {4e11, 3e-6}, {9e11, 0}, {2e12, 0}}};
  const Move moves[] = {
      {{2, 2, 4, 4, 8},
       "7x33x10x100x17x50[pp,-,-,cp,-,dp+tp]",
       "[dp,pp+cp,tp,-,-,-]"},
      {Shape(5, 2), "7x33x10x100x17x50[-,pp,cp,tp,ep,-]sum(dp)",
       "[ep,-,-,pp+cp,tp,-]", uneven_links}};
  for (const Move& move : moves) {
    const absl::StatusOr<Reshard> reshard = Plan(move);
    ASSERT_TRUE(reshard.ok()) << reshard.status();
    EXPECT_GT(reshard->cost.collectives, 1);
  }
}

TEST(PlanReshardTest, RefusesWhatCannotBePriced) {
  EXPECT_THAT(Steps({{2}, "8x?[dp,-]", "[-,-]"}),
              HasSubstr("INVALID_ARGUMENT: tensor.shape[1]: got -1"));
  EXPECT_THAT(Steps({{2}, "_", "[]"}),
              HasSubstr("INVALID_ARGUMENT: tensor.absent"));
}

TEST(PlanReshardTest, EndsAtTheLimitOrWhenStopped) {
  const Move huge = {Shape(12, 2), "4096x4096[-,-]sum(dp)", "[-,-]"};
  EXPECT_THAT(Steps(huge), testing::AllOf(HasSubstr("RESOURCE_EXHAUSTED"),
                                          HasSubstr("max_reshard_work")));
  int polls = 0;
  const Stop stop([&polls] {
    return ++polls < 3 ? absl::OkStatus() : absl::CancelledError("gone");
  });
  EXPECT_EQ(Plan(huge, stop).status(), absl::CancelledError("gone"));
  EXPECT_EQ(polls, 3);
}

// Batches and graphs add up their searches' work by counting these polls.
TEST(PlanReshardTest, PollsWhileItComparesTheChunksOfAHugeMesh) {
  const auto count_polls = [](const Move& move) {
    int polls = 0;
    const Stop stop([&polls] {
      ++polls;
      return absl::OkStatus();
    });
    EXPECT_EQ(Plan(move, stop).status(), absl::OkStatus());
    return polls;
  };
  const Move swap = {{2, 1 << 19}, "1[dp+tp]", "[tp+dp]"};
  EXPECT_GE(count_polls(swap), (1 << 20) / WorkMeter::kUnitsPerPoll - 1);
  const Stop gone([] { return absl::CancelledError("gone"); });
  EXPECT_EQ(Plan(swap, gone).status(), absl::CancelledError("gone"));
  // A cut into one piece needs no comparing.
  EXPECT_EQ(count_polls({{1024, 1024, 1}, "4[dp+tp]", "[dp+cp+tp]"}), 0);
}

TEST(ReshardTableTest, RefusesATableThatWouldFillMemory) {
  const ProcessMesh mesh = ProcessMesh::Create({2}).value();
  const std::vector<DistAttr> many(10'000);
  EXPECT_THAT(ReshardTable::Create(mesh, Cluster::Create(mesh).value(), {},
                                   DType::kFloat32, many, many)
                  .status()
                  .ToString(),
              HasSubstr("max_reshard_table_work"));
}

TEST(ClusterTest, RefusesBadRates) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const struct {
    ClusterSpec spec;
    const char* want;
  } kCases[] = {
      {{.links = {{}}}, "cluster.links: got 1"},
      {{.links = {{}, {-1, 0}}}, "cluster.links[1].bytes_per_second: got -1"},
      {{.links = {{1, kInfinity}, {}}}, "cluster.links[0].latency_seconds"},
      {{.flops_per_second = std::numeric_limits<double>::quiet_NaN()},
       "cluster.flops_per_second"},
      {{.memory_bytes_per_second = kInfinity},
       "cluster.memory_bytes_per_second"},
      {{.memory_bytes = -1}, "cluster.memory_bytes: got -1"},
  };
  const ProcessMesh mesh = ProcessMesh::Create({2, 2}).value();
  for (const auto& c : kCases) {
    EXPECT_THAT(Cluster::Create(mesh, c.spec).status().ToString(),
                HasSubstr(c.want));
  }
}

}  // namespace
}  // namespace shardplan
