#include "shardplan/client.h"

#include <atomic>
#include <csignal>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/mock_server.h"
#include "tests/support/server_process.h"

namespace shardplan {
namespace {

using ::absl::StatusCode;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Property;

v1::InferSpmdRequest CutVector(const std::string& op, int64_t size) {
  v1::InferSpmdRequest request;
  request.set_op(op);
  request.mutable_process_mesh()->add_shape(4);
  request.add_inputs()->add_shape(size);
  request.mutable_inputs(0)->mutable_dist_attr()->add_dims_mapping(0);
  return request;
}

class ClientTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_TRUE(server_.ok()) << server_.status(); }
  const std::string& address() { return (*server_)->address(); }

  absl::StatusOr<std::unique_ptr<ServerProcess>> server_ =
      ServerProcess::Start();
};

TEST_F(ClientTest, AsksAboutAnOp) {
  const Client client(address());
  const v1::InferSpmdRequest request = CutVector("elu", 10);

  const auto answer = client.InferSpmd(request);
  ASSERT_TRUE(answer.ok()) << answer.status();
  EXPECT_THAT(answer->outputs(0).dist_attr().dims_mapping(), ElementsAre(0));

  v1::BatchInferSpmdRequest batch;
  *batch.add_requests() = CutVector("no_such_op", 10);
  *batch.add_requests() = request;
  const auto results = client.BatchInferSpmd(batch);
  ASSERT_TRUE(results.ok()) << results.status();
  EXPECT_EQ(results->results(0).error().code(),
            static_cast<int>(StatusCode::kNotFound));
  EXPECT_EQ(results->results(1).response().DebugString(),
            answer->DebugString());

  v1::LocateShardsRequest locate;
  *locate.mutable_process_mesh() = request.process_mesh();
  *locate.mutable_tensor() = answer->outputs(0);
  const auto located = client.LocateShards(locate);
  ASSERT_TRUE(located.ok()) << located.status();
  EXPECT_THAT(located->shards(3).offset(), ElementsAre(9));

  v1::PlanReshardRequest gather;
  *gather.mutable_process_mesh() = request.process_mesh();
  *gather.mutable_tensor() = request.inputs(0);
  const auto gathered = client.PlanReshard(gather);
  ASSERT_TRUE(gathered.ok()) << gathered.status();
  EXPECT_EQ(gathered->reshard().cost().bytes_sent(),
            36);  // 3 floats to 3 peers.

  v1::ListStrategiesRequest list;
  *list.mutable_request() = request;
  const auto listed = client.ListStrategies(list);
  ASSERT_TRUE(listed.ok()) << listed.status();
  EXPECT_EQ(listed->strategies_size(), 2);  // Cut, and whole.

  const auto rules = client.ListRules();
  ASSERT_TRUE(rules.ok()) << rules.status();
  EXPECT_THAT(rules->rules(),
              Contains(Property(&v1::ListRulesResponse::Rule::op, "matmul")));

  const auto info = client.GetServerInfo();
  ASSERT_TRUE(info.ok()) << info.status();
  EXPECT_TRUE(info->limits().contains("max_batch_items"));
}

TEST_F(ClientTest, PlansAHundredThousandNodes) {
  constexpr int kNodes = 100'000;
  const v1::InferSpmdRequest op = CutVector("elu", 8);
  v1::PlanGraphRequest request;
  *request.mutable_process_mesh() = op.process_mesh();
  v1::Graph& graph = *request.mutable_graph();
  graph.add_inputs()->set_name("0");
  *graph.mutable_inputs(0)->mutable_tensor() = op.inputs(0);
  for (int i = 0; i < kNodes; ++i) {
    v1::Graph::Node& node = *graph.add_nodes();
    node.set_op(op.op());
    node.add_inputs(std::to_string(i));
    node.add_outputs(std::to_string(i + 1));
  }
  graph.add_outputs()->set_name(std::to_string(kNodes));

  const auto plan = Client(address()).PlanGraph(request);
  ASSERT_TRUE(plan.ok()) << plan.status();
  EXPECT_GT(plan->ByteSizeLong(), 4 << 20);  // gRPC's default limit.
  EXPECT_EQ(plan->nodes_size(), kNodes);
  EXPECT_THAT(plan->outputs(0).tensor().dist_attr().dims_mapping(),
              ElementsAre(0));

  const Client hurried(address(), {.timeout = -absl::Seconds(1)});
  EXPECT_EQ(hurried.PlanGraph(request).status().code(),
            StatusCode::kDeadlineExceeded);
}

TEST_F(ClientTest, KeepsTheCodeAndMessageOfAnError) {
  const absl::Status status =
      Client(address()).InferSpmd(CutVector("matmull", 8)).status();
  EXPECT_EQ(status.code(), StatusCode::kNotFound);
  EXPECT_THAT(std::string(status.message()), HasSubstr("matmull"));
}

TEST_F(ClientTest, GivesEachThreadItsOwnAnswers) {
  const Client client(address());
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int64_t first = 1000; first <= 8000; first += 1000) {
    threads.emplace_back([&client, first] {
      for (int64_t size = first; size < first + 50; ++size) {
        const auto answer = client.InferSpmd(CutVector("elu", size));
        ASSERT_TRUE(answer.ok()) << answer.status();
        EXPECT_THAT(answer->outputs(0).shape(), ElementsAre(size));
      }
    });
  }
}

TEST_F(ClientTest, PrefersTheCallsTimeoutToItsOwn) {
  const absl::Duration past = -absl::Seconds(1);
  const absl::Duration never = absl::InfiniteDuration();
  const struct {
    absl::string_view why;
    ClientOptions client;
    CallOptions call;
    StatusCode want;
  } kCases[] = {
      {"the default applies", {past}, {}, StatusCode::kDeadlineExceeded},
      {"a call extends it", {past}, {never}, StatusCode::kOk},
      {"a call shortens it", {never}, {past}, StatusCode::kDeadlineExceeded},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    EXPECT_EQ(Client(address(), c.client).ListRules({}, c.call).status().code(),
              c.want);
  }
}

TEST(ClientFaultTest, GivesUpOnASilentServer) {
  absl::Notification finished;
  const MockServer server([&](const auto&, auto&) {
    finished.WaitForNotification();
    return absl::OkStatus();
  });
  const Client client(server.address(), {.timeout = absl::Milliseconds(100)});
  EXPECT_EQ(client.BatchInferSpmd({}).status().code(),
            StatusCode::kDeadlineExceeded);
  finished.Notify();
}

TEST(ClientFaultTest, RetriesOnlyWhatMayPass) {
  const struct {
    absl::string_view why;
    size_t request_bytes;
    StatusCode fault;
    int faults;
    int want_attempts;
    StatusCode want;
  } kCases[] = {
      {"a brief outage", 10, StatusCode::kUnavailable, 2, 3, StatusCode::kOk},
      {"the largest request", 16 << 20, StatusCode::kUnavailable, 2, 3,
       StatusCode::kOk},
      {"more than gRPC's five attempts", 10, StatusCode::kUnavailable, 5, 6,
       StatusCode::kOk},
      {"a server that is stopping", 10, StatusCode::kCancelled, 1, 2,
       StatusCode::kOk},
      {"a giant is never sent", 68 << 20, StatusCode::kUnavailable, 1, 0,
       StatusCode::kResourceExhausted},
      {"a refusal is final", 10, StatusCode::kResourceExhausted, 1, 1,
       StatusCode::kResourceExhausted},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    std::atomic<int> attempts = 0;
    const MockServer server([&](const auto& request, auto&) {
      EXPECT_EQ(request.requests(0).op().size(), c.request_bytes);
      return absl::Status(++attempts <= c.faults ? c.fault : StatusCode::kOk,
                          "scripted");
    });
    v1::BatchInferSpmdRequest request;
    request.add_requests()->mutable_op()->resize(c.request_bytes, 'a');
    EXPECT_EQ(Client(server.address()).BatchInferSpmd(request).status().code(),
              c.want);
    EXPECT_EQ(attempts, c.want_attempts);
  }
}

TEST(ClientFaultTest, BacksOffAndEndsWithTheTimeout) {
  std::atomic<int> attempts = 0;
  const MockServer server([&](const auto&, auto&) {
    ++attempts;
    return absl::UnavailableError("busy");
  });
  const Client client(server.address(), {.timeout = absl::Milliseconds(500)});
  // The second is for an attempt that the deadline overtakes.
  EXPECT_THAT(
      client.BatchInferSpmd({}).status().code(),
      testing::AnyOf(StatusCode::kUnavailable, StatusCode::kDeadlineExceeded));
  EXPECT_LT(attempts, 20);
}

TEST_F(ClientTest, DoesNotWaitOutItsTimeoutForADeadServer) {
  const Client client(address(),
                      {.timeout = absl::Seconds(20),
                       .reconnect_timeout = absl::Milliseconds(200)});
  ASSERT_TRUE(client.GetServerInfo().ok());
  kill((*server_)->pid(), SIGKILL);
  (*server_)->Stop();
  const absl::Status status = client.PlanGraph({}).status();
  EXPECT_EQ(status.code(), StatusCode::kUnavailable);
  EXPECT_THAT(std::string(status.message()),
              HasSubstr("stopped answering, and was not back within 200ms"));
}

TEST_F(ClientTest, NeverFallsBackFromBadTlsOptions) {
  const Client client(address(), {.tls = TlsOptions{.ca_file = ""}});
  EXPECT_EQ(client.status().message(), "tls.ca_file: '' is not a file's name");
  EXPECT_EQ(client.GetServerInfo().status(), client.status());
}

TEST(ClientFaultTest, ReceivesTheLargestReply) {
  constexpr size_t kBytes = 64 << 20;
  const MockServer server([](const auto&, v1::BatchInferSpmdResponse& reply) {
    reply.add_results()->mutable_error()->mutable_message()->resize(kBytes,
                                                                    'a');
    return absl::OkStatus();
  });
  const auto reply = Client(server.address()).BatchInferSpmd({});
  ASSERT_TRUE(reply.ok()) << reply.status();
  EXPECT_EQ(reply->results(0).error().message().size(), kBytes);
}

}  // namespace
}  // namespace shardplan
