#include "server/options/options.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "client/tls/text_flag.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/capacity/cpu_limit.h"

using shardplan::server::Address;
using shardplan::server::kMiB;
using shardplan::tls::TextFlag;

ABSL_FLAG(Address, listen, (Address{"127.0.0.1", 50051}),
          "HOST:PORT for gRPC. Port 0 takes any free one.");
ABSL_FLAG(Address, metrics_listen, (Address{"127.0.0.1", 9464}),
          "HOST:PORT for Prometheus metrics, at /metrics.");
ABSL_FLAG(TextFlag, health_listen, {},
          "HOST:PORT for gRPC's health service alone, in plaintext, for probes "
          "that cannot use TLS.");
ABSL_FLAG(
    TextFlag, private_to, {},
    "The id of the parent process. The server then opens no port, listens "
    "on a Unix socket that no other user can reach, and ends with its "
    "parent.");
ABSL_FLAG(TextFlag, tls_cert, {},
          "A PEM file with the server's certificate, then any intermediate "
          "ones. With it, --listen takes only TLS.");
ABSL_FLAG(TextFlag, tls_key, {},
          "A PEM file with the unencrypted private key of --tls_cert.");
ABSL_FLAG(TextFlag, tls_client_ca, {},
          "A PEM file of authorities. With it, only clients with a certificate "
          "from one of them are served.");
ABSL_FLAG(int, workers, 0,
          "Threads for batches and other long calls, and as many again for "
          "long searches. 0 takes one per core that the container may use, and "
          "at least 2.");
ABSL_FLAG(
    int, plan_workers, 0,
    "Threads for PlanGraph and PlanJob, each with one search at a time. 0 "
    "takes one per core that the container may use, and at least 2.");
ABSL_FLAG(int, max_queued_calls, 1024,
          "How many calls may wait for --workers, and as many again for a long "
          "search. More are refused with UNAVAILABLE.");
ABSL_FLAG(int, max_queued_plans, 0,
          "How many distinct plans may wait for --plan_workers. More are "
          "refused with UNAVAILABLE. 0 takes 16 for each worker.");
ABSL_FLAG(int64_t, work_memory_bytes, 1024 * kMiB,
          "Memory for the requests, searches and unsent replies of all calls. "
          "A call that finds no room is refused with UNAVAILABLE.");
ABSL_FLAG(int64_t, plan_cache_bytes, 64 * kMiB,
          "Memory for recent plans. 0 turns the cache off; equal requests in "
          "flight still share one search.");
ABSL_FLAG(absl::Duration, max_connection_age, absl::InfiniteDuration(),
          "After this long a client is asked to reconnect, and so finds new "
          "replicas. Its calls in flight still finish. inf never asks.");
ABSL_FLAG(absl::Duration, drain_delay, absl::ZeroDuration(),
          "How long to go on taking calls after SIGTERM, while reporting "
          "NOT_SERVING, so that load balancers can catch up.");
ABSL_FLAG(absl::Duration, drain_timeout, absl::Seconds(20),
          "How long calls in flight may take to finish after SIGTERM and "
          "--drain_delay.");
ABSL_FLAG(absl::Duration, slow_call_threshold, absl::Seconds(1),
          "Calls that take at least this long are logged. inf logs none.");

namespace shardplan::server {
namespace {

template <typename T>
std::string NameOf(const absl::Flag<T>& flag) {
  return absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name());
}

template <typename T>
absl::StatusOr<T> Number(const absl::Flag<T>& flag, int64_t least,
                         int64_t most) {
  const T number = absl::GetFlag(flag);
  if (number >= least && number <= most) return number;
  return Invalid(NameOf(flag), ": got ", number, ", but needs ", least, " to ",
                 most);
}

absl::StatusOr<int> WorkerCount(const absl::Flag<int>& flag) {
  constexpr int kMaxWorkers = 1024;
  ASSIGN_OR_RETURN(const int workers, Number(flag, 0, kMaxWorkers));
  if (workers > 0) return workers;
  // Each rank of a large machine may have a private server.
  constexpr int kMaxPrivateWorkers = 4;
  const bool is_private = absl::GetFlag(FLAGS_private_to).text.has_value();
  return std::clamp(UsableCores(), 2,
                    is_private ? kMaxPrivateWorkers : kMaxWorkers);
}

absl::StatusOr<Capacity::Options> CapacityOptions() {
  constexpr int kMaxQueued = 1'000'000;
  constexpr int kQueuedPlansPerWorker = 16;
  constexpr int64_t kMaxBytes = int64_t{1} << 50;
  Capacity::Options options = {};
  ASSIGN_OR_RETURN(options.workers, WorkerCount(FLAGS_workers));
  ASSIGN_OR_RETURN(options.plan_workers, WorkerCount(FLAGS_plan_workers));
  ASSIGN_OR_RETURN(options.max_queued_calls,
                   Number(FLAGS_max_queued_calls, 1, kMaxQueued));
  ASSIGN_OR_RETURN(options.max_queued_plans,
                   Number(FLAGS_max_queued_plans, 0, kMaxQueued));
  if (options.max_queued_plans == 0) {
    options.max_queued_plans = kQueuedPlansPerWorker * options.plan_workers;
  }
  ASSIGN_OR_RETURN(
      options.work_memory_bytes,
      Number(FLAGS_work_memory_bytes, kLeastWorkMemoryBytes, kMaxBytes));
  ASSIGN_OR_RETURN(options.plan_cache_bytes,
                   Number(FLAGS_plan_cache_bytes, 0, kMaxBytes));
  // Less would hold hardly a plan, and is meant as MiB.
  constexpr int64_t kLeastCacheBytes = 64 * kKiB;
  if (options.plan_cache_bytes > 0 &&
      options.plan_cache_bytes < kLeastCacheBytes) {
    return Invalid("--plan_cache_bytes: got ", options.plan_cache_bytes,
                   ", but needs ", kLeastCacheBytes,
                   " bytes or more, or 0 for no cache");
  }
  return options;
}

absl::StatusOr<absl::Duration> Time(
    const absl::Flag<absl::Duration>& flag,
    absl::Duration least = absl::ZeroDuration()) {
  const absl::Duration time = absl::GetFlag(flag);
  if (time >= least) return time;
  return Invalid(NameOf(flag), ": got ", absl::FormatDuration(time),
                 ", but needs ", absl::FormatDuration(least), " or more");
}

absl::StatusOr<std::optional<Address>> HealthAddress() {
  const auto text = absl::GetFlag(FLAGS_health_listen).text;
  if (!text.has_value()) return std::nullopt;
  Address address;
  std::string error;
  if (AbslParseFlag(*text, &address, &error)) return address;
  return Invalid("--health_listen: got ", Quote(*text), ", but ", error);
}

absl::StatusOr<std::optional<tls::Pems>> TlsFiles() {
  ASSIGN_OR_RETURN(
      tls::Pems pems,
      tls::ReadPems(
          {"--tls_client_ca", absl::GetFlag(FLAGS_tls_client_ca).text},
          {"--tls_cert", absl::GetFlag(FLAGS_tls_cert).text},
          {"--tls_key", absl::GetFlag(FLAGS_tls_key).text}));
  if (!pems.chain.empty()) return pems;
  if (pems.authorities.empty()) return std::nullopt;
  return Invalid("--tls_client_ca: needs --tls_cert and --tls_key too");
}

absl::StatusOr<std::optional<int>> Owner() {
  const auto text = absl::GetFlag(FLAGS_private_to).text;
  if (!text.has_value()) return std::nullopt;
  const int owner = getppid();
  if (*text != absl::StrCat(owner)) {
    return Invalid("--private_to: got ", Quote(*text),
                   ", but the parent process is ", owner);
  }
  for (const char* name :
       {"listen", "metrics_listen", "health_listen", "tls_cert", "tls_key",
        "tls_client_ca", "drain_delay", "drain_timeout"}) {
    const absl::CommandLineFlag& flag = *absl::FindCommandLineFlag(name);
    if (flag.CurrentValue() != flag.DefaultValue()) {
      return Invalid("--", name, ": has no use with --private_to");
    }
  }
  return owner;
}

}  // namespace

absl::StatusOr<Options> OptionsFromFlags() {
  Options options = {.listen = absl::GetFlag(FLAGS_listen),
                     .metrics_listen = absl::GetFlag(FLAGS_metrics_listen)};
  ASSIGN_OR_RETURN(options.private_to, Owner());
  ASSIGN_OR_RETURN(options.health_listen, HealthAddress());
  ASSIGN_OR_RETURN(options.tls, TlsFiles());
  ASSIGN_OR_RETURN(options.capacity, CapacityOptions());
  ASSIGN_OR_RETURN(options.max_connection_age,
                   Time(FLAGS_max_connection_age, absl::Milliseconds(100)));
  ASSIGN_OR_RETURN(options.drain_delay, Time(FLAGS_drain_delay));
  ASSIGN_OR_RETURN(options.drain_timeout, Time(FLAGS_drain_timeout));
  ASSIGN_OR_RETURN(options.slow_call_threshold,
                   Time(FLAGS_slow_call_threshold));
  return options;
}

}  // namespace shardplan::server
