#include <google/protobuf/stubs/logging.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <thread>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/transport/grpc_endpoint.h"
#include "server/transport/metrics_endpoint.h"
#include "server/version.h"

using shardplan::server::Address;

ABSL_FLAG(Address, listen, (Address{"127.0.0.1", 50051}),
          "HOST:PORT for gRPC. Port 0 takes any free one.");
ABSL_FLAG(Address, metrics_listen, (Address{"127.0.0.1", 9464}),
          "HOST:PORT for Prometheus metrics, at /metrics.");
ABSL_FLAG(int, workers, 0,
          "Threads for batches and other long calls, and as many again for "
          "long searches. 0 takes one per core, and at least 2.");
ABSL_FLAG(int, plan_workers, 0,
          "Threads for PlanGraph, each of which plans one graph at a time. 0 "
          "takes one per core, and at least 2.");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(20),
          "How long calls in flight may take to finish after SIGTERM.");

namespace shardplan::server {
namespace {

absl::StatusOr<int> WorkerCount(const absl::Flag<int>& flag) {
  constexpr int kMaxWorkers = 1024;
  const int workers = absl::GetFlag(flag);
  if (workers < 0 || workers > kMaxWorkers) {
    return Invalid("--", absl::GetFlagReflectionHandle(flag).Name(), ": got ",
                   workers, ", but needs 0 to ", kMaxWorkers);
  }
  if (workers > 0) return workers;
  return std::max<int>(std::thread::hardware_concurrency(), 2);
}

absl::Status Serve() {
  ASSIGN_OR_RETURN(const int workers, WorkerCount(FLAGS_workers));
  ASSIGN_OR_RETURN(const int plan_workers, WorkerCount(FLAGS_plan_workers));
  if (absl::GetFlag(FLAGS_drain_timeout) < absl::ZeroDuration()) {
    return Invalid("--drain_timeout: got a negative time, but needs 0 or more");
  }
  // Blocked before any thread starts, so that only sigwait takes them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGTERM);
  sigaddset(&stop_signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  // Protobuf would log a line for each request with bad text in it.
  google::protobuf::SetLogHandler(nullptr);
  // Debian's abseil is built to track lock order, which taxes each gRPC lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  Metrics metrics(BuiltinRules());
  const Environment environment = {BuiltinRules(), metrics};
  Pools pools = {WorkerPool(workers), WorkerPool(workers),
                 WorkerPool(plan_workers)};
  ASSIGN_OR_RETURN(
      const MetricsEndpoint http,
      MetricsEndpoint::Start(absl::GetFlag(FLAGS_metrics_listen), metrics));
  ASSIGN_OR_RETURN(
      const std::unique_ptr<GrpcEndpoint> grpc,
      GrpcEndpoint::Start(absl::GetFlag(FLAGS_listen), environment, pools));
  std::cout << "shardplan-server " << kVersion << " listening on "
            << grpc->address().ToString() << ", metrics on "
            << http.address().ToString() << std::endl;

  int received = 0;
  sigwait(&stop_signals, &received);
  grpc->Drain(absl::GetFlag(FLAGS_drain_timeout));
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::server

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "serves tensor placements over gRPC, until SIGTERM or SIGINT");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "server/main.cc");
  };
  usage.version_string = [] {
    return absl::StrCat("shardplan-server ", shardplan::server::kVersion, "\n");
  };
  absl::SetFlagsUsageConfig(usage);
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  const absl::Status status =
      arguments.size() > 1
          ? shardplan::Invalid("got the argument ",
                               shardplan::Quote(arguments[1]),
                               ", but takes only flags; see --help")
          : shardplan::server::Serve();
  if (status.ok()) return 0;
  std::cerr << "shardplan-server: " << status.message() << "\n";
  return 1;
}
