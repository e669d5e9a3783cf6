#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

// A test that must catch a batch at work tries again if the batch ends first.
constexpr int kAttempts = 20;

// Quick to send and slow to answer: each item has a long rule to compile.
std::string SlowBatch() {
  const std::string item = InferBytes(
      "op: 'f' inputs { shape: 4 } custom_rules { op: 'f' signature: 'a -> a' }"
      "custom_rules { op: 'g' signature: '" +
      Repeat("a,", 200) + "a -> a' }");
  return Repeat(BatchBytes({item}), 10'000);
}

double EndedBatches(const Samples& samples) {
  return samples.Sum("shardplan_calls_total", {R"(method="BatchInferSpmd")"});
}

double Inferences(const Samples& samples) {
  return samples.Sum("shardplan_inferences_total");
}

class ConcurrencyTest : public ServerFixture {
 protected:
  // With many cores, a batch would end before a test could catch it at work.
  void SetUp() override { Start({"--workers=2"}); }

  Samples AwaitIdle() const {
    return ScrapeUntil([](const Samples& now) { return now.InFlight() == 0; });
  }
};

TEST_F(ConcurrencyTest, ClientsGetTheAnswersThatTheyWouldGetAlone) {
  struct Exchange {
    const char* method;
    std::string request;
    absl::StatusOr<std::string> reply = "";
  };
  std::vector<Exchange> exchanges = {{kListRules}, {kGetServerInfo}};
  std::vector<std::string> items = {MatmulBytes(), UnknownOpBytes(), "\xff"};
  for (int i = 1; i <= 12; ++i) {
    // A third of these name a mesh dim that does not exist.
    const std::string tensor =
        absl::StrCat("{ shape: [", i, ", 6] dist_attr { dims_mapping: [", i % 3,
                     ", -1] } }");
    items.push_back(InferBytes("op: 'mean' inputs " + tensor));
    // One name with two meanings shows a rule that outlives its request.
    items.push_back(InferBytes(
        absl::StrCat("op: 'f' custom_rules { op: 'f' signature: 'a b -> ",
                     i % 2 == 0 ? "a" : "b a", "' } inputs ", tensor)));
    exchanges.push_back({kLocateShards, LocateBytes("tensor " + tensor)});
    exchanges.push_back(
        {kBatchInferSpmd, Repeat(BatchBytes(items), int64_t{4} * i)});
  }
  for (const std::string& item : items) exchanges.push_back({kInferSpmd, item});
  for (Exchange& e : exchanges) e.reply = Call(e.method, e.request);

  constexpr int kClients = 8;
  std::vector<std::jthread> clients;
  clients.reserve(kClients);
  for (int client = 0; client < kClients; ++client) {
    clients.emplace_back([&, client] {
      const Channel own(server().address());
      const Channel& used = client % 2 == 0 ? own : channel();
      for (size_t i = 0; i < exchanges.size(); ++i) {
        const size_t index = (i + client * size_t{7}) % exchanges.size();
        const Exchange& e = exchanges[index];
        const auto reply = used.Call(e.method, e.request);
        EXPECT_TRUE(reply == e.reply)
            << e.method << ", exchange " << index << ": " << reply.status();
      }
    });
  }
  clients.clear();

  const Samples samples = Scrape();
  EXPECT_EQ(samples.InFlight(), 0);
  EXPECT_EQ(samples.Sum("shardplan_calls_total"),
            (kClients + 1) * exchanges.size());
}

TEST_F(ConcurrencyTest, SmallCallsOvertakeLargeBatches) {
  constexpr int kBatches = 4;
  const std::string batch = SlowBatch();
  const std::pair<const char*, std::string> small_calls[] = {
      {kInferSpmd, MatmulBytes()},
      {kHealthCheck, ""},
      // These share the worker pool with the batches.
      {kBatchInferSpmd, BatchBytes({MatmulBytes()})},
      {kLocateShards, LocateBytes("tensor {}")},
  };
  const auto batches_in_flight = [](const Samples& samples) {
    return samples.Sum("shardplan_calls_in_flight",
                       {R"(method="BatchInferSpmd")"});
  };
  bool overtook = false;
  for (int attempt = 0; attempt < kAttempts && !overtook; ++attempt) {
    const double ended = EndedBatches(AwaitIdle());
    std::vector<std::unique_ptr<OpenCall>> batches(kBatches);
    for (auto& call : batches) call = channel().Open(kBatchInferSpmd, batch);
    ScrapeUntil([&](const Samples& now) {
      return batches_in_flight(now) == kBatches || EndedBatches(now) > ended;
    });
    for (const auto& [method, request] : small_calls) {
      ASSERT_EQ(Call(method, request).status(), absl::OkStatus()) << method;
    }
    overtook = batches_in_flight(Scrape()) == kBatches;
  }
  EXPECT_TRUE(overtook) << "a batch always ended before the small calls did";
}

TEST_F(ConcurrencyTest, CancellingABatchStopsItsWork) {
  const std::string batch = SlowBatch();
  const int items = FromReply<v1::BatchInferSpmdRequest>(batch).requests_size();
  bool stopped = false;
  for (int attempt = 0; attempt < kAttempts && !stopped; ++attempt) {
    const double before = Inferences(Scrape());
    const auto call = channel().Open(kBatchInferSpmd, batch);
    ScrapeUntil([&](const Samples& now) { return Inferences(now) > before; });
    call->Cancel();
    AwaitIdle();
    stopped = Inferences(Scrape()) < before + items;
  }
  EXPECT_TRUE(stopped) << "every cancelled batch was answered in full";
  EXPECT_EQ(Scrape().Sum("shardplan_calls_total", {R"(code="CANCELLED")"}), 1);
  EXPECT_EQ(Call(kInferSpmd, MatmulBytes()).status(), absl::OkStatus());
}

// The deadline doubles until the server has seen it pass on a call at work.
TEST_F(ConcurrencyTest, DeadlineEndsABatchAndIsCountedAsSuch) {
  const std::string batch = SlowBatch();
  const auto expired = [](const Samples& samples) {
    return samples.Sum("shardplan_calls_total",
                       {R"(code="DEADLINE_EXCEEDED")"});
  };
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    absl::Status status = absl::DeadlineExceededError("");
    for (absl::Duration timeout = absl::Milliseconds(1); !status.ok();
         timeout *= 2) {
      status = Call(kBatchInferSpmd, batch, {.timeout = timeout}).status();
      ASSERT_TRUE(status.ok() || absl::IsDeadlineExceeded(status)) << status;
      if (expired(AwaitIdle()) > 0) return;
    }
  }
  FAIL() << "no call was counted as DEADLINE_EXCEEDED";
}

TEST_F(ConcurrencyTest, CallsAbandonedAtAnyStageLeaveNothingInFlight) {
  const std::pair<const char*, std::string> requests[] = {
      {kInferSpmd, MatmulBytes()},
      {kBatchInferSpmd, Repeat(BatchBytes({MatmulBytes()}), 1000)},
      {kLocateShards, LocateBytes("process_mesh { shape: 20000 } tensor {}")},
  };
  for (int round = 0; round < 20; ++round) {
    const Channel short_lived(server().address());
    for (const auto& [method, request] : requests) {
      short_lived.Open(method, request)->Cancel();
      const absl::Status status =
          Call(method, request, {.timeout = absl::Microseconds(250) * round})
              .status();
      EXPECT_TRUE(status.ok() || absl::IsDeadlineExceeded(status)) << status;
    }
  }
  EXPECT_EQ(Call(kInferSpmd, MatmulBytes()).status(), absl::OkStatus());
  EXPECT_EQ(AwaitIdle().InFlight(), 0);
}

}  // namespace
}  // namespace shardplan
