// Costs, reshards and strategies on the wire. What the searches find is tested
// in core/.
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using ::testing::HasSubstr;

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

// Powers of two, so that costs are exact.
constexpr char kCluster[] = R"(
    cluster { links { bytes_per_second: 64 latency_seconds: 1 }
              links { bytes_per_second: 128 latency_seconds: 0.25 }
              flops_per_second: 16 memory_bytes_per_second: 1024 })";

// PROPAGATE leaves mesh dim 1 idle, though compute is slow.
constexpr char kMatmul[] = R"(op: "matmul"
    inputs { shape: [8, 4] dist_attr { dims_mapping: [0, -1] } }
    inputs { shape: [4, 4] })";

class PricingTest : public ServerFixture {
 protected:
  v1::InferSpmdResponse Infer(const std::string& request) const {
    return FromReply<v1::InferSpmdResponse>(Call(kInferSpmd, request));
  }
  v1::ListStrategiesResponse List(const std::string& request,
                                  int limit = 0) const {
    return FromReply<v1::ListStrategiesResponse>(
        Call(kListStrategies, ListBytes(request, limit)));
  }
  static std::string Matmul(absl::string_view options = "") {
    return InferBytes(absl::StrCat(kMatmul, kCluster, options));
  }
};

TEST_F(PricingTest, SpellsOutEachKindOfStep) {
  const struct {
    absl::string_view from, to, step;
    double seconds, bytes;
  } kCases[] = {
      {"partial { mesh_dim: 1 }", "",
       "kind: ALL_REDUCE mesh_dims: 1 result { dims_mapping: [-1, -1] }", 0.75,
       64},
      {"dims_mapping: [1, -1]", "",
       "kind: ALL_GATHER mesh_dims: 1 result { dims_mapping: [-1, -1] } "
       "gathered_dim: 0",
       0.5, 32},
      {"dims_mapping: [0, -1] partial { mesh_dim: 1 }", "dims_mapping: [0, 1]",
       "kind: REDUCE_SCATTER mesh_dims: 1 result { dims_mapping: [0, 1] } "
       "scattered_dim: 1",
       0.375, 16},
      {"dims_mapping: [-1, 1]", "dims_mapping: [1, -1]",
       "kind: ALL_TO_ALL mesh_dims: 1 result { dims_mapping: [1, -1] } "
       "gathered_dim: 1 scattered_dim: 0",
       0.375, 16},
      {"dims_mapping: [0, 1]", "dims_mapping: [1, 0]",
       "kind: PERMUTE mesh_dims: [0, 1] result { dims_mapping: [1, 0] }", 1.25,
       16},
      {"", "multi_dims_mapping: [{mesh_dims: [1, 0]}, {}]",
       "kind: SLICE mesh_dims: [1, 0] scattered_dim: 0 result { "
       "multi_dims_mapping: [{mesh_dims: [1, 0]}, {}] }",
       0, 0},
      {"", "partial { reduce: MAX }",
       "kind: MAKE_PARTIAL mesh_dims: 0 result { dims_mapping: [-1, -1] "
       "partial { reduce: MAX } }",
       0, 0},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.step);
    const std::string request =
        ReshardBytes(absl::StrCat("tensor { shape: [4, 4] dist_attr {", c.from,
                                  "} } target {", c.to, "}", kCluster));
    const std::string cost = absl::StrCat(
        " cost { seconds: ", c.seconds, " communication_seconds: ", c.seconds,
        " bytes_sent: ", c.bytes, " collectives: ", c.bytes > 0 ? 1 : 0, " }");
    ExpectMessage(
        FromReply<v1::PlanReshardResponse>(Call(kPlanReshard, request)),
        absl::StrCat("reshard { steps {", c.step, cost, "}", cost, "}"));
  }
}

TEST_F(PricingTest, NothingToMoveIsAnEmptyReshard) {
  ExpectMessage(FromReply<v1::PlanReshardResponse>(
                    Call(kPlanReshard, ReshardBytes("tensor { shape: 4 }"))),
                "reshard { cost {} }");
}

TEST_F(PricingTest, PropagateIsPricedOnlyWhenExplained) {
  const v1::InferSpmdResponse plain = Infer(InferBytes(kMatmul));
  EXPECT_FALSE(plain.has_cost());
  ExpectMessage(Infer(Matmul("policy: PROPAGATE")), plain.ShortDebugString());

  v1::InferSpmdResponse explained =
      Infer(Matmul("explain: true process_mesh { shape: [2, 2] dim_names: "
                   "['rows', 'idle'] }"));
  EXPECT_THAT(explained.explanation(), HasSubstr("rows"));
  explained.clear_explanation();
  // 2 * 4 * 4 * 4 flops.
  ExpectMessage(explained, plain.ShortDebugString() + R"(
      reshards { cost {} } reshards { cost {} }
      cost { seconds: 8 compute_seconds: 8 })");
}

TEST_F(PricingTest, CheapestIsTheFirstStrategy) {
  const v1::InferSpmdResponse cheapest = Infer(Matmul("policy: CHEAPEST"));
  EXPECT_EQ(cheapest.cost().seconds(), 4);
  EXPECT_EQ(cheapest.reshards_size(), 2);
  const v1::ListStrategiesResponse list = List(Matmul());
  ASSERT_FALSE(list.strategies().empty());
  ExpectMessage(cheapest, list.strategies(0).ShortDebugString());
}

TEST_F(PricingTest, LimitKeepsTheStartOfTheList) {
  const v1::ListStrategiesResponse all = List(Matmul());
  const int count = all.strategies_size();
  ASSERT_GT(count, 2);
  EXPECT_FALSE(all.truncated());
  for (const int limit : {1, count - 1, count, 2147483647}) {
    SCOPED_TRACE(limit);
    v1::ListStrategiesResponse want = all;
    while (want.strategies_size() > limit)
      want.mutable_strategies()->RemoveLast();
    want.set_truncated(limit < count);
    ExpectMessage(List(Matmul(), limit), want.ShortDebugString());
  }
}

TEST_F(PricingTest, ListsWhatThePolicyWouldChooseBesideTheStrategies) {
  const v1::ListStrategiesResponse plain = List(Matmul());
  EXPECT_FALSE(plain.has_chosen());
  for (const char* options :
       {"policy: PROPAGATE", "policy: CHEAPEST", "explain: true"}) {
    SCOPED_TRACE(options);
    v1::ListStrategiesResponse want = plain;
    *want.mutable_chosen() = Infer(Matmul(options));
    ExpectMessage(List(Matmul(options)), want.ShortDebugString());
  }
}

TEST_F(PricingTest, AKernelsOwnCollectivesHaveTheirCost) {
  const v1::ListStrategiesResponse list = List(InferBytes(R"(
      op: "cross_entropy_with_softmax" process_mesh { shape: 2 }
      inputs { shape: [4, 8] } inputs { shape: [4, 1] dtype: "int64" })"));
  int seen = 0;
  for (const v1::Strategy& strategy : list.strategies()) {
    for (const v1::Obligation& obligation : strategy.obligations()) {
      const bool communicates =
          obligation.kind() == v1::Obligation::KERNEL_COMMUNICATES;
      EXPECT_EQ(obligation.cost().collectives(), communicates ? 3 : 0);
      seen += communicates;
    }
  }
  EXPECT_EQ(seen, 1);
}

// Short searches end where they start, and long ones move to another thread.
TEST_F(PricingTest, BatchGivesEachItemItsOwnAnswerOnce) {
  const std::vector<std::string> items = {MatmulBytes(),
                                          HardCheapestBytes(kLongSearchRank),
                                          Matmul("explain: true"),
                                          UnknownOpBytes(),
                                          HardCheapestBytes(kLongSearchRank),
                                          Matmul("policy: CHEAPEST")};
  const auto batch = FromReply<v1::BatchInferSpmdResponse>(
      Call(kBatchInferSpmd, BatchBytes(items)));
  const Samples samples = Scrape();
  EXPECT_EQ(samples.Sum("shardplan_inferences_total"), 5);
  EXPECT_EQ(samples.Sum("shardplan_failed_batch_items_total"), 1);
  ASSERT_EQ(batch.results_size(), std::ssize(items));
  for (int i = 0; i < batch.results_size(); ++i) {
    EXPECT_TRUE(AsReply(batch.results(i)) == Call(kInferSpmd, items[i])) << i;
  }
}

TEST_F(PricingTest, ReverseNamesAnOutputThatNoStrategyProduces) {
  const std::string request = InferBytes(R"(
      op: "softmax" direction: REVERSE policy: CHEAPEST inputs { shape: 4 }
      outputs { shape: 4 dist_attr { dims_mapping: 0 } })");
  constexpr auto kCode = absl::StatusCode::kFailedPrecondition;
  ExpectRefused(request, kCode, "outputs[0]", "softmax");
  ExpectError(Call(kListStrategies, ListBytes(request)).status(), kCode,
              "request.outputs[0]", "softmax");
  const Samples samples = Scrape();
  const std::vector<std::string> labels = {R"(code="FAILED_PRECONDITION")"};
  EXPECT_EQ(samples.Sum("shardplan_calls_total", labels), 2);
  EXPECT_EQ(samples.Sum("shardplan_failed_batch_items_total", labels), 1);
}

struct Refusal {
  std::string given, field, detail;
};

TEST_F(PricingTest, EveryMethodRefusesABadCluster) {
  const Refusal kCases[] = {
      {"links {}", "links", "2 dims"},
      {"links: [{}, {bytes_per_second: -1}]", "links[1].bytes_per_second",
       "got -1"},
      {"links: [{latency_seconds: nan}, {}]", "links[0].latency_seconds",
       "got nan"},
      {"flops_per_second: inf", "flops_per_second", "got inf"},
      {"memory_bytes_per_second: -inf", "memory_bytes_per_second", "got -inf"},
      {"memory_bytes: -1", "memory_bytes", "got -1"},
  };
  for (const Refusal& c : kCases) {
    SCOPED_TRACE(c.given);
    const std::string cluster = " cluster {" + c.given + "}";
    const std::string field = "cluster." + c.field;
    // PROPAGATE has no use for it.
    const std::string request = InferBytes(kMatmul + cluster);
    ExpectRefused(request, kInvalid, field, c.detail);
    ExpectError(Call(kListStrategies, ListBytes(request)).status(), kInvalid,
                "request." + field, c.detail);
    ExpectError(
        Call(kPlanReshard, ReshardBytes("tensor {}" + cluster)).status(),
        kInvalid, field, c.detail);
  }
}

TEST_F(PricingTest, RefusesWhatCannotBePriced) {
  const Refusal kCases[] = {
      {"inputs {} policy: 3", "policy", "got 3"},
      {"inputs {} policy: -1", "policy", "got -1"},
      {"inputs { shape: [2, -1] } policy: CHEAPEST", "inputs[0].shape[1]",
       "-1"},
      {"inputs { shape: [2, -1] } explain: true", "inputs[0].shape[1]", "-1"},
  };
  for (const Refusal& c : kCases) {
    SCOPED_TRACE(c.given);
    const std::string request = InferBytes("op: 'relu' " + c.given);
    ExpectRefused(request, kInvalid, c.field, c.detail);
    ExpectError(Call(kListStrategies, ListBytes(request)).status(), kInvalid,
                "request." + c.field, c.detail);
  }
}

TEST_F(PricingTest, RefusesABadList) {
  ExpectError(Call(kListStrategies).status(), kInvalid, "request", "required");
  ExpectError(Call(kListStrategies, ListBytes(Matmul(), -1)).status(), kInvalid,
              "limit", "got -1");
  ExpectError(Call(kListStrategies, ListBytes(UnknownOpBytes())).status(),
              absl::StatusCode::kNotFound, "request.op", "no_such_op");
}

TEST_F(PricingTest, RefusesABadReshard) {
  const Refusal kCases[] = {
      {"", "tensor", "required"},
      {"tensor {} process_mesh {}", "process_mesh.shape", "no dims"},
      {"tensor { absent: true }", "tensor.absent", "true"},
      {"tensor { shape: [2, -1] }", "tensor.shape[1]", "-1"},
      {"tensor { dtype: 'real' }", "tensor.dtype", "'real'"},
      {"tensor { shape: 4 } target { dims_mapping: [0, 1] }",
       "target.dims_mapping", "rank 1"},
      {"tensor { shape: 4 } target { dims_mapping: 2 }",
       "target.dims_mapping[0]", "2 dims"},
      {"tensor {} target { partial { reduce: ANY } }",
       "target.partial[0].reduce", "bool"},
  };
  for (const Refusal& c : kCases) {
    SCOPED_TRACE(c.given);
    ExpectError(Call(kPlanReshard, ReshardBytes(c.given)).status(), kInvalid,
                c.field, c.detail);
  }
}

}  // namespace
}  // namespace shardplan
