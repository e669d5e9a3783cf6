#include "server/options.h"

#include <algorithm>
#include <string>
#include <thread>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "client/tls/text_flag.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

using shardplan::server::Address;
using shardplan::tls::TextFlag;

ABSL_FLAG(Address, listen, (Address{"127.0.0.1", 50051}),
          "HOST:PORT for gRPC. Port 0 takes any free one.");
ABSL_FLAG(Address, metrics_listen, (Address{"127.0.0.1", 9464}),
          "HOST:PORT for Prometheus metrics, at /metrics.");
ABSL_FLAG(TextFlag, health_listen, {},
          "HOST:PORT for gRPC's health service alone, in plaintext, for probes "
          "that cannot use TLS.");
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
          "long searches. 0 takes one per core, and at least 2.");
ABSL_FLAG(int, plan_workers, 0,
          "Threads for PlanGraph, each of which plans one graph at a time. 0 "
          "takes one per core, and at least 2.");
ABSL_FLAG(absl::Duration, max_connection_age, absl::Minutes(5),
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

absl::StatusOr<int> WorkerCount(const absl::Flag<int>& flag) {
  constexpr int kMaxWorkers = 1024;
  const int workers = absl::GetFlag(flag);
  if (workers < 0 || workers > kMaxWorkers) {
    return Invalid(NameOf(flag), ": got ", workers, ", but needs 0 to ",
                   kMaxWorkers);
  }
  if (workers > 0) return workers;
  return std::max<int>(std::thread::hardware_concurrency(), 2);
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

}  // namespace

absl::StatusOr<Options> OptionsFromFlags() {
  Options options = {.listen = absl::GetFlag(FLAGS_listen),
                     .metrics_listen = absl::GetFlag(FLAGS_metrics_listen)};
  ASSIGN_OR_RETURN(options.health_listen, HealthAddress());
  ASSIGN_OR_RETURN(options.tls, TlsFiles());
  ASSIGN_OR_RETURN(options.workers, WorkerCount(FLAGS_workers));
  ASSIGN_OR_RETURN(options.plan_workers, WorkerCount(FLAGS_plan_workers));
  ASSIGN_OR_RETURN(options.max_connection_age,
                   Time(FLAGS_max_connection_age, absl::Milliseconds(100)));
  ASSIGN_OR_RETURN(options.drain_delay, Time(FLAGS_drain_delay));
  ASSIGN_OR_RETURN(options.drain_timeout, Time(FLAGS_drain_timeout));
  ASSIGN_OR_RETURN(options.slow_call_threshold,
                   Time(FLAGS_slow_call_threshold));
  return options;
}

}  // namespace shardplan::server
