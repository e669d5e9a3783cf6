// Long searches hold up no other call, and end when nobody waits for them.
#include <csignal>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

// Each layer has a shape of its own, so that none shares another's tables.
std::string HardPlanBytes() {
  v1::PlanGraphRequest request = Perceptron(2000);
  request.set_relative_gap(0);
  ParseText("shape: [2, 3, 4]", *request.mutable_process_mesh());
  auto& inputs = *request.mutable_graph()->mutable_inputs();
  for (int i = 0; i < inputs.size(); ++i) {
    ParseText(absl::StrCat("shape: [", 1000 + i, ", ", 1001 + i, "]"),
              *inputs[i].mutable_tensor());
  }
  return request.SerializeAsString();
}

std::string HardJobBytes() {
  return SmallJob(512,
                  "hardware { devices: 1536 } global_batch: 6144 limit: 100")
      .SerializeAsString();
}

struct LongCall {
  std::string method;
  // Left alone, it runs for seconds.
  std::string (*request)();
};

void PrintTo(const LongCall& call, std::ostream* out) { *out << call.method; }

class SearchTest : public ServerFixture,
                   public testing::WithParamInterface<LongCall> {
 protected:
  void SetUp() override {
    Start({"--workers=1", "--plan_workers=1", "--drain_timeout=0s"});
  }

  // Returns once the server has taken them all.
  std::vector<std::unique_ptr<OpenCall>> Open(int count) const {
    std::vector<std::unique_ptr<OpenCall>> calls(count);
    for (auto& call : calls) call = channel().Open(Path(), request_);
    ScrapeUntil([&](const Samples& now) {
      return now.InFlight() + Ended(now) >= count;
    });
    return calls;
  }

  std::string Path() const {
    return "/shardplan.v1.ShardPlanner/" + GetParam().method;
  }

  static double Ended(const Samples& samples) {
    return samples.Sum("shardplan_calls_total");
  }
  static double EndedAs(const Samples& samples, absl::string_view code) {
    return samples.Sum("shardplan_calls_total",
                       {absl::StrCat("code=\"", code, "\"")});
  }

  const std::string request_ = GetParam().request();
};

TEST_P(SearchTest, ShortCallsOvertakeIt) {
  // More than there are threads, gRPC's included.
  constexpr int kCalls = 64;
  const auto calls = Open(kCalls);
  const std::string cheapest =
      InferBytes("op: 'relu' policy: CHEAPEST inputs { shape: 4 }");
  const std::pair<const char*, std::string> short_calls[] = {
      {kHealthCheck, ""},
      {kInferSpmd, MatmulBytes()},
      {kInferSpmd, cheapest},
      {kBatchInferSpmd, BatchBytes({MatmulBytes(), cheapest})},
      {kPlanReshard, HardReshardBytes(1)},
      {kLocateShards, LocateBytes("tensor {}")},
  };
  for (const auto& [method, request] : short_calls) {
    ASSERT_EQ(Call(method, request).status(), absl::OkStatus()) << method;
  }
  EXPECT_GT(Scrape().InFlight(), kCalls / 2);
}

// A search that ran on would end with its own outcome.
TEST_P(SearchTest, CancellingEndsIt) {
  for (const auto& call : Open(2)) call->Cancel();
  const Samples samples = ScrapeUntil([](const Samples& now) {
    return Ended(now) == 2 && now.Sum("shardplan_busy_workers") == 0;
  });
  EXPECT_EQ(EndedAs(samples, "CANCELLED"), 2);
}

TEST_P(SearchTest, ItsDeadlineEndsIt) {
  Samples samples = Scrape();
  // Too short a deadline passes before the call arrives.
  for (absl::Duration timeout = absl::Milliseconds(50); Ended(samples) == 0;
       timeout *= 2) {
    ASSERT_EQ(Call(Path(), request_, {.timeout = timeout}).status().code(),
              absl::StatusCode::kDeadlineExceeded);
    samples =
        ScrapeUntil([](const Samples& now) { return now.InFlight() == 0; });
  }
  // The client cancels at its deadline, which may come before the server's.
  EXPECT_EQ(
      EndedAs(samples, "DEADLINE_EXCEEDED") + EndedAs(samples, "CANCELLED"),
      Ended(samples));
}

TEST_P(SearchTest, ShutdownEndsIt) {
  const auto calls = Open(8);
  server().process().Signal(SIGTERM);
  const absl::Status status = calls.back()->Finish().status();
  EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsCancelled(status))
      << status;
  EXPECT_EQ(server().process().Wait().exit_code, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Methods, SearchTest,
    testing::Values(
        LongCall{"InferSpmd", [] { return HardCheapestBytes(12); }},
        LongCall{"BatchInferSpmd",
                 [] { return BatchBytes({HardCheapestBytes(12)}); }},
        LongCall{"ListStrategies",
                 [] { return ListBytes(HardCheapestBytes(12)); }},
        LongCall{"PlanReshard", [] { return HardReshardBytes(12); }},
        LongCall{"PlanGraph", HardPlanBytes},
        LongCall{"PlanJob", HardJobBytes}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace shardplan
