// Starting, being found, and stopping.
#include <google/protobuf/descriptor.pb.h>
#include <google/protobuf/unknown_field_set.h>

#include <csignal>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "grpc/health/v1/health.pb.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using LifecycleTest = ServerFixture;
using Health = grpc::health::v1::HealthCheckResponse;
using ::testing::HasSubstr;

constexpr char kPlanner[] = "shardplan.v1.ShardPlanner";
constexpr char kHealth[] = "grpc.health.v1.Health";
constexpr char kReflect[] =
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo";

// Runs a server that is expected not to start.
ProcessResult RunWith(const std::string& flag) {
  return RunProcess({ServerProcess::Path(), "--listen=127.0.0.1:0",
                     "--metrics_listen=127.0.0.1:0", flag});
}

TEST(FlagsTest, ListensOnLoopbackByDefault) {
  EXPECT_THAT(
      RunWith("--help").out,
      testing::AllOf(
          testing::ContainsRegex(R"(--listen [^;]*;\s+default: 127\.0\.0\.1:)"),
          testing::ContainsRegex(
              R"(--metrics_listen [^;]*;\s+default: 127\.0\.0\.1:)")));
}

TEST(FlagsTest, PrintsItsVersion) {
  const ProcessResult result = RunWith("--version");
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.out, "shardplan-server " SHARDPLAN_VERSION "\n");
}

TEST(FlagsTest, RefusesBadOnes) {
  const struct {
    std::string why, flag, message;
  } kCases[] = {
      {"no port", "--listen=127.0.0.1", "expected HOST:PORT"},
      {"no host", "--listen=:0", "expected HOST:PORT"},
      {"a port past the range", "--listen=127.0.0.1:65536", "'listen'"},
      {"a negative port", "--metrics_listen=127.0.0.1:-1", "'metrics_listen'"},
      {"a URL", "--metrics_listen=http://127.0.0.1:0", "expected HOST:PORT"},
      {"a list", "--metrics_listen=127.0.0.1:0,127.0.0.1:0", "HOST:PORT"},
      {"IPv6 without brackets", "--listen=::1:0", "expected HOST:PORT"},
      {"a time without a unit", "--drain_timeout=5", "'drain_timeout'"},
      {"a negative time", "--drain_timeout=-1s", "--drain_timeout"},
      {"negative workers", "--workers=-1", "--workers: got -1"},
      {"too many workers", "--workers=1025", "0 to 1024"},
      {"negative planners", "--plan_workers=-1", "--plan_workers: got -1"},
      {"an unknown flag", "--port=0", "'port'"},
      {"an argument", "serve", "'serve'"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const ProcessResult result = RunWith(c.flag);
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_THAT(result.err, HasSubstr(c.message));
    EXPECT_EQ(result.out, "");
  }
}

TEST_F(LifecycleTest, ExitsWithAClearMessageOnATakenPort) {
  for (const char* flag : {"--listen", "--metrics_listen"}) {
    for (const std::string& taken :
         {server().address(), server().metrics_address()}) {
      const ProcessResult result = RunWith(absl::StrCat(flag, "=", taken));
      EXPECT_EQ(result.exit_code, 1);
      EXPECT_THAT(result.err,
                  HasSubstr(absl::StrCat("cannot listen on ", taken, " (", flag,
                                         "): the port is already in use")));
      EXPECT_EQ(result.out, "");
    }
  }
}

TEST_F(LifecycleTest, IsHealthyOverallAndByService) {
  for (const char* service : {"", kPlanner}) {
    EXPECT_EQ(
        FromReply<Health>(Call(kHealthCheck, BytesField(1, service))).status(),
        Health::SERVING)
        << service;
  }
  EXPECT_EQ(Call(kHealthCheck, BytesField(1, "other")).status().code(),
            absl::StatusCode::kNotFound);
}

// The values of the field at `path`. gRPC installs no header for reflection's
// messages, so they are read by the numbers in its reflection.proto.
std::vector<std::string> FieldsAt(const absl::StatusOr<std::string>& reply,
                                  std::initializer_list<int> path) {
  EXPECT_EQ(reply.status(), absl::OkStatus());
  std::vector<std::string> values = {reply.value_or("")};
  for (const int number : path) {
    for (const std::string& message : std::exchange(values, {})) {
      google::protobuf::UnknownFieldSet fields;
      EXPECT_TRUE(fields.ParseFromString(message));
      for (int i = 0; i < fields.field_count(); ++i) {
        if (fields.field(i).number() != number) continue;
        values.push_back(fields.field(i).length_delimited());
      }
    }
  }
  return values;
}

TEST_F(LifecycleTest, ReflectionListsTheServices) {
  constexpr int kListServices = 7;
  EXPECT_THAT(
      FieldsAt(Call(kReflect, BytesField(kListServices, "*")), {6, 1, 1}),
      testing::IsSupersetOf({std::string(kPlanner), std::string(kHealth)}));
}

TEST_F(LifecycleTest, ReflectionDescribesTheServices) {
  constexpr int kFileContainingSymbol = 4;
  const struct {
    std::string service;
    std::vector<std::string> methods;
  } kCases[] = {
      {kPlanner,
       {"InferSpmd", "BatchInferSpmd", "ListRules", "GetServerInfo",
        "LocateShards", "PlanReshard", "ListStrategies", "PlanGraph",
        "PlanJob"}},
      {kHealth, {"Check", "Watch"}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.service);
    std::vector<std::string> methods, files, imports;
    for (const std::string& bytes :
         FieldsAt(Call(kReflect, BytesField(kFileContainingSymbol, c.service)),
                  {4, 1})) {
      const auto file = FromReply<google::protobuf::FileDescriptorProto>(bytes);
      files.push_back(file.name());
      imports.insert(imports.end(), file.dependency().begin(),
                     file.dependency().end());
      for (const auto& service : file.service()) {
        for (const auto& method : service.method()) {
          methods.push_back(method.name());
        }
      }
    }
    EXPECT_THAT(methods, testing::IsSupersetOf(c.methods));
    EXPECT_THAT(imports, testing::Each(testing::AnyOfArray(files)));
  }
}

class DrainTest : public ServerFixture {
 protected:
  // Longer than a test may run: a server that waits for it fails the test.
  void SetUp() override { Start({"--drain_timeout=24h"}); }

  // Returns once the server has taken the call. Its reply is too long to be
  // sent before it is read.
  std::unique_ptr<OpenCall> OpenLongCall() const {
    auto call =
        channel().Open(kBatchInferSpmd, Repeat(BatchBytes({InferBytes(R"(
            op: "unbind" inputs { shape: [64, -1, -1, -1, -1, -1] })")}),
                                               kItems));
    ScrapeUntil([](const Samples& now) {
      return now.Sum("shardplan_inferences_total") > 0;
    });
    return call;
  }

  // Sends `signal`, and returns once health checks show that it has arrived.
  void BeginDrain(int signal) const {
    const auto watch = channel().Open(kHealthWatch, "");
    ASSERT_EQ(FromReply<Health>(watch->Read().value_or("")).status(),
              Health::SERVING);
    server().process().Signal(signal);
    ASSERT_EQ(FromReply<Health>(watch->Read().value_or("")).status(),
              Health::NOT_SERVING);
  }

  int ExitCode() const { return server().process().Wait().exit_code; }

  static constexpr int kItems = 1000;
};

TEST_F(DrainTest, FinishesACallInFlightAndTakesNoNewOnes) {
  const auto call = OpenLongCall();
  BeginDrain(SIGTERM);
  absl::Status refusal;
  while (refusal.ok()) {
    refusal = Channel(server().address(), /*connect=*/false)
                  .Call(kGetServerInfo, "")
                  .status();
  }
  // A call that was arriving as the listener closed is cancelled.
  EXPECT_TRUE(absl::IsUnavailable(refusal) || absl::IsCancelled(refusal))
      << refusal;

  const auto batch = FromReply<v1::BatchInferSpmdResponse>(call->Finish());
  ASSERT_EQ(batch.results_size(), kItems);
  EXPECT_TRUE(batch.results(kItems - 1).has_response());
  EXPECT_EQ(ExitCode(), 0);
}

TEST_F(DrainTest, GivesUpOnACallAfterTheTimeout) {
  Start({"--drain_timeout=0s"});
  const auto call = OpenLongCall();
  server().process().Signal(SIGTERM);
  EXPECT_EQ(ExitCode(), 0);
  EXPECT_FALSE(call->Finish().ok());
}

TEST_F(DrainTest, StopsOnSigintToo) {
  BeginDrain(SIGINT);
  EXPECT_EQ(ExitCode(), 0);
}

TEST_F(DrainTest, DoesNotWaitForIdleClientsOrHealthWatchers) {
  const Channel idle(server().address());
  ASSERT_EQ(idle.Call(kInferSpmd, MatmulBytes()).status(), absl::OkStatus());
  const auto watch = channel().Open(kHealthWatch, "");
  ASSERT_TRUE(watch->Read().has_value());
  server().process().Signal(SIGTERM);
  EXPECT_EQ(ExitCode(), 0);
}

}  // namespace
}  // namespace shardplan
