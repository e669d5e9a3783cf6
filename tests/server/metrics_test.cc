#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/http.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using ::testing::HasSubstr;
using ::testing::StartsWith;

class MetricsTest : public ServerFixture {
 protected:
  // Each place where the caller names something holds "secret".
  void SendTraffic() const {
    const std::string custom = InferBytes(R"(
        op: "secret_op" inputs { shape: 4 }
        process_mesh { shape: 2 dim_names: "secret_dim" }
        custom_rules { op: "secret_op" signature: "secret -> secret" })");
    const std::string unknown = InferBytes("op: 'secret_unknown'");
    const std::string invalid =
        InferBytes("op: 'relu' inputs { dtype: 'secret_dtype' }");
    const std::vector<std::string> items = {MatmulBytes(), MatmulBytes(),
                                            custom, unknown, invalid};
    for (const std::string& item : items) Call(kInferSpmd, item).IgnoreError();
    Call(kBatchInferSpmd, BatchBytes(items)).IgnoreError();
    Call(kListRules).IgnoreError();
    Call(kGetServerInfo, Repeat("secret", 1000)).IgnoreError();
    Call(kLocateShards, LocateBytes("tensor {}")).IgnoreError();
    Call(kPlanGraph, PlanBytes(R"(
        custom_rules { op: "secret_op" signature: "secret -> secret" }
        graph { inputs { name: "secret" tensor { shape: 4 } }
                nodes { op: "secret_op" inputs: "secret" outputs: "secret2" }
                outputs { name: "secret2" } })"))
        .IgnoreError();
    Call(kPlanJob,
         SmallJob(1, "trainer { name: 'secret' }").SerializeAsString())
        .IgnoreError();
    Call("/shardplan.v1.ShardPlanner/secret").IgnoreError();
    HttpGet(server().metrics_address(), "/secret");
  }

  HttpReply Page() const {
    return HttpGet(server().metrics_address(), "/metrics");
  }
};

TEST_F(MetricsTest, CountsTraffic) {
  SendTraffic();
  const Samples samples = Scrape();
  const struct {
    std::string name;
    std::vector<std::string> labels;
    double want;
  } kCases[] = {
      {"calls_total", {}, 11},
      {"calls_total", {R"(method="InferSpmd")", R"(code="OK")"}, 3},
      {"calls_total", {R"(method="InferSpmd")", R"(code="NOT_FOUND")"}, 1},
      {"calls_total",
       {R"(method="InferSpmd")", R"(code="INVALID_ARGUMENT")"},
       1},
      {"calls_total", {R"(method="BatchInferSpmd")", R"(code="OK")"}, 1},
      {"calls_total", {R"(method="PlanGraph")", R"(code="OK")"}, 1},
      {"calls_total", {R"(method="PlanJob")", R"(code="INVALID_ARGUMENT")"}, 1},
      {"calls_total", {R"(method="ListRules")", R"(code="OK")"}, 1},
      {"calls_total", {R"(method="LocateShards")", R"(code="OK")"}, 1},
      {"calls_total",
       {R"(method="GetServerInfo")", R"(code="RESOURCE_EXHAUSTED")"},
       1},
      {"call_duration_seconds_count", {}, 11},
      {"call_duration_seconds_count", {R"(method="InferSpmd")"}, 5},
      {"call_duration_seconds_bucket",
       {R"(method="InferSpmd")", R"(le="+Inf")"},
       5},
      {"inferences_total", {}, 6},
      {"inferences_total", {R"(op="matmul")"}, 4},
      {"inferences_total", {R"(op="custom")"}, 2},
      {"inferences_total", {R"(op="relu")"}, 0},
      {"failed_batch_items_total", {R"(code="NOT_FOUND")"}, 1},
      {"failed_batch_items_total", {R"(code="INVALID_ARGUMENT")"}, 1},
      {"calls_in_flight", {}, 0},
      {"build_info", {"version=\"" SHARDPLAN_VERSION "\""}, 1},
  };
  for (const auto& c : kCases) {
    EXPECT_EQ(samples.Sum("shardplan_" + c.name, c.labels), c.want)
        << c.name << testing::PrintToString(c.labels);
  }
  EXPECT_GT(samples.Sum("shardplan_call_duration_seconds_sum"), 0);
}

TEST_F(MetricsTest, CallersCannotAddOrNameSeries) {
  const Samples before = Scrape();
  SendTraffic();
  const Samples after = Scrape();
  ASSERT_FALSE(after.by_series.empty());
  for (const auto& [series, value] : after.by_series) {
    EXPECT_THAT(series, StartsWith("shardplan_"));
    EXPECT_TRUE(before.by_series.contains(series)) << series;
  }
  EXPECT_THAT(Page().body, testing::Not(HasSubstr("secret")));
}

TEST_F(MetricsTest, ServesOnlyTheMetricsPage) {
  EXPECT_THAT(Page().head,
              testing::AllOf(HasSubstr(" 200 "),
                             HasSubstr("text/plain; version=0.0.4")));
  for (const char* path : {"/", "/CMakeCache.txt", "/metrics.txt"}) {
    EXPECT_THAT(HttpGet(server().metrics_address(), path).head,
                HasSubstr(" 404 "))
        << path;
  }
}

TEST_F(MetricsTest, PassesPromtool) {
  SendTraffic();
  const std::string page = Page().body;
  ASSERT_THAT(page, HasSubstr("shardplan_calls_total"));
  const ProcessResult result =
      RunProcess({"promtool", "check", "metrics"}, page);
  if (result.exit_code == 127) {
    GTEST_SKIP() << "promtool is not in PATH; ./dev test provides it";
  }
  EXPECT_EQ(result.exit_code, 0) << result.out << result.err;
}

}  // namespace
}  // namespace shardplan
