#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/constants/version.h"
#include "server/log/log.h"
#include "server/options/options.h"
#include "server/process/monitor.h"
#include "server/transport/grpc_endpoint.h"
#include "server/transport/metrics_endpoint.h"
#include "server/transport/private_socket.h"

namespace shardplan::server {
namespace {

// Call it before any thread starts, so that only sigwait takes the signals.
sigset_t BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

// Threads grow in number with the cores, and at the usual 8 MiB each, their
// stacks would use up a limit on address space.
void UseSmallStacks() {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 2 * kMiB);
  pthread_setattr_default_np(&attributes);
  pthread_attr_destroy(&attributes);
}

// Each connection takes a file, and the usual soft limit is only 1,024.
void AllowAllFiles() {
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

// Once gRPC has failed to accept a connection, it never listens on that port
// again, and says so only in its log. The server then stops, to be restarted.
std::atomic<bool> lost_port = false;
void StopIfPortIsLost(absl::string_view grpc_message) {
  if (absl::StartsWith(grpc_message, "Failed accept4") &&
      !lost_port.exchange(true)) {
    kill(getpid(), SIGTERM);
  }
}

// Never destroyed, because gRPC's threads may log until the process ends.
Log& StartLog(absl::Duration slow_call_threshold) {
  static Log& log =
      *new Log(STDERR_FILENO, absl::ToDoubleSeconds(slow_call_threshold));
  gpr_set_log_function([](gpr_log_func_args* entry) {
    log.Grpc(entry->severity == GPR_LOG_SEVERITY_ERROR ? "error" : "info",
             entry->message);
    StopIfPortIsLost(entry->message);
  });
  // Protobuf would log a line for each request with bad text in it.
  google::protobuf::SetLogHandler(nullptr);
  return log;
}

// Clients and tests wait for this, and take the address from it.
std::string ReadyLine(const GrpcEndpoint& grpc) {
  return absl::StrCat("shardplan-server ", kVersion, " listening on ",
                      grpc.address().ToString());
}

void Announce(const Options& options, const GrpcEndpoint& grpc,
              const MetricsEndpoint& http, Log& log) {
  const std::string listen = grpc.address().ToString();
  const std::string metrics = http.address().ToString();
  const std::string health =
      grpc.health_address() ? grpc.health_address()->ToString() : "";
  const char* security = "plaintext";
  if (options.tls.has_value()) {
    security = options.tls->authorities.empty() ? "tls" : "mutual_tls";
  }
  log.Lifecycle("start",
                {{"version", kVersion},
                 {"listen", listen},
                 {"security", security},
                 {"metrics_listen", metrics},
                 {"health_listen", health},
                 {"workers", int64_t{options.capacity.workers}},
                 {"plan_workers", int64_t{options.capacity.plan_workers}},
                 {"work_memory_bytes", options.capacity.work_memory_bytes},
                 {"plan_cache_bytes", options.capacity.plan_cache_bytes}});
  std::cout << ReadyLine(grpc) << ", metrics on " << metrics
            << (health.empty() ? "" : ", health on ") << health << std::endl;
}

// Returns only if it cannot start.
absl::Status ServePrivately(Options options, pid_t owner,
                            const sigset_t& stop_signals,
                            const Environment& environment, Capacity& capacity,
                            Log& log) {
  setsid();  // Ctrl-C at the owner's terminal is not meant for the server.
  ASSIGN_OR_RETURN(std::unique_ptr<PrivateSocket> socket,
                   PrivateSocket::Create());
  options.listen = socket->address();
  ASSIGN_OR_RETURN(const std::unique_ptr<GrpcEndpoint> grpc,
                   GrpcEndpoint::Start(options, environment, capacity, log));
  std::cout << ReadyLine(*grpc) << std::endl;

  // PR_SET_PDEATHSIG would follow one thread of the owner, and a pipe would
  // stay open in its forks.
  constexpr timespec kPollInterval = {.tv_nsec = 100'000'000};
  while (getppid() == owner &&
         sigtimedwait(&stop_signals, nullptr, &kPollInterval) < 0) {
  }
  socket.reset();
  std::_Exit(0);  // Nobody is left to drain for, and the owner may be waiting.
}

absl::Status Serve() {
  ASSIGN_OR_RETURN(const Options options, OptionsFromFlags());
  const sigset_t stop_signals = BlockStopSignals();
  std::signal(SIGPIPE, SIG_IGN);
  UseSmallStacks();
  AllowAllFiles();
  Log& log = StartLog(options.slow_call_threshold);
  // Debian's abseil is built to track lock order, which taxes each gRPC lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);

  Metrics metrics(BuiltinRules());
  const Environment environment = {BuiltinRules(), metrics};
  Capacity capacity(options.capacity);
  ReportCapacity(capacity, metrics);
  const std::jthread housekeeping = StartHousekeeping(capacity);
  if (options.private_to.has_value()) {
    return ServePrivately(options, *options.private_to, stop_signals,
                          environment, capacity, log);
  }
  ASSIGN_OR_RETURN(const MetricsEndpoint http,
                   MetricsEndpoint::Start(options.metrics_listen, metrics));
  ASSIGN_OR_RETURN(const std::unique_ptr<GrpcEndpoint> grpc,
                   GrpcEndpoint::Start(options, environment, capacity, log));
  Announce(options, *grpc, http, log);

  int received = 0;
  sigwait(&stop_signals, &received);
  const absl::Time signalled = absl::Now();
  log.Lifecycle("drain",
                {{"signal", received == SIGTERM ? "SIGTERM" : "SIGINT"}});
  grpc->Drain(options.drain_delay, options.drain_timeout);
  log.Lifecycle("stop", {{"drain_seconds",
                          absl::ToDoubleSeconds(absl::Now() - signalled)}});
  return lost_port ? absl::UnavailableError(
                         "could not accept a connection, and gRPC would accept "
                         "no more; is the limit on open files too low?")
                   : absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::server

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "serves tensor placements over gRPC, until SIGTERM or SIGINT");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](absl::string_view file) {
    return absl::EndsWith(file, "options/options.cc");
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
