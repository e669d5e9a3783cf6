#include "server/transport/grpc_endpoint.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <limits>

#include "absl/time/clock.h"
#include "core/base/status_macros.h"
#include "server/process/breaker.h"
#include "server/transport/keepalive.h"
#include "server/transport/planner_service.h"
#include "server/transport/uploads.h"

namespace shardplan::server {
namespace {

std::shared_ptr<grpc::ServerCredentials> Credentials(
    const std::optional<tls::Pems>& pems) {
  if (!pems.has_value()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions ssl(
      pems->authorities.empty()
          ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
          : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  ssl.pem_root_certs = pems->authorities;
  ssl.pem_key_cert_pairs = {
      {.private_key = pems->key, .cert_chain = pems->chain}};
  return grpc::SslServerCredentials(ssl);
}

// For gRPC, the largest int means never.
int Milliseconds(absl::Duration time) {
  return static_cast<int>(std::min<int64_t>(absl::ToInt64Milliseconds(time),
                                            std::numeric_limits<int>::max()));
}

void SetConnectionLifetime(absl::Duration max_age,
                           grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             Milliseconds(max_age));
  // A plan may take any time, and would start again if it were cut.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS,
                             Milliseconds(absl::InfiniteDuration()));
  KeepAlive(builder);
}

void BoundBuffers(grpc::ServerBuilder& builder) {
  // gRPC applies its size limit only after buffering and inflating a message.
  // So a quota bounds the buffers, compression is off, and each method applies
  // its own limit, with an error that names it. gRPC's limit is for health and
  // reflection, which would make several copies of whatever they were sent.
  builder.SetMaxReceiveMessageSize(kMaxPlanBytes.value + 4 * kMiB);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxBufferedBytes));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  // A request that waits at the gate gets no further than its first window, of
  // 64 KiB. Probing the bandwidth would widen that to many megabytes.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
}

}  // namespace

GrpcEndpoint::GrpcEndpoint() = default;
GrpcEndpoint::~GrpcEndpoint() = default;

absl::StatusOr<std::unique_ptr<GrpcEndpoint>> GrpcEndpoint::Start(
    const Options& options, const Environment& environment, Capacity& capacity,
    Log& log) {
  std::unique_ptr<GrpcEndpoint> endpoint(new GrpcEndpoint);
  endpoint->address_ = options.listen;
  endpoint->service_ =
      MakePlannerService(environment, capacity, log, endpoint->open_calls_);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(endpoint->service_.get());
  builder.AddListeningPort(options.listen.ToString(), Credentials(options.tls),
                           &endpoint->address_.port);
  SetConnectionLifetime(options.max_connection_age, builder);
  // Otherwise two servers silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  BoundBuffers(builder);
  // Each costs time on every call. Calls check their own deadlines.
  for (const char* unused : {GRPC_ARG_ENABLE_DEADLINE_CHECKS,
                             GRPC_ARG_ENABLE_PER_MESSAGE_COMPRESSION,
                             GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION}) {
    builder.AddChannelArgument(unused, 0);
  }

  endpoint->server_ = builder.BuildAndStart();
  if (endpoint->server_ == nullptr)
    return CannotListen("--listen", options.listen);
  endpoint->server_->GetHealthCheckService()->SetServingStatus(
      kPlannerServiceName, true);
  if (options.health_listen.has_value()) {
    ASSIGN_OR_RETURN(
        endpoint->health_,
        HealthEndpoint::Start(*options.health_listen, kPlannerServiceName));
  }
  return endpoint;
}

void GrpcEndpoint::Drain(absl::Duration delay, absl::Duration grace) {
  constexpr std::chrono::milliseconds kPollInterval(10);
  server_->GetHealthCheckService()->Shutdown();
  if (health_ != nullptr) health_->ReportNotServing();
  absl::SleepFor(delay);

  // Shutdown cancels a call whose request is still arriving, so it waits for a
  // moment without one. The second half of the grace is kept for answering.
  const absl::Time start = absl::Now();
  while (absl::Now() < start + grace / 2 && AnyRequestIsArriving()) {
    absl::SleepFor(absl::FromChrono(kPollInterval));
  }
  const std::future<void> shutdown = std::async(std::launch::async, [&] {
    server_->Shutdown(absl::ToChronoTime(start + grace));
  });
  // Shutdown also waits for health watchers, and for idle clients to answer its
  // goodbye, which they may not even read. So once the last reply has had time
  // to arrive, the connections that remain are closed.
  constexpr absl::Duration kLinger = absl::Seconds(1);
  absl::Time last_busy = absl::Now();
  while (shutdown.wait_for(kPollInterval) == std::future_status::timeout) {
    if (open_calls_ > 0) {
      last_busy = absl::Now();
    } else if (absl::Now() - last_busy > kLinger) {
      grpc_server_cancel_all_calls(server_->c_server());
    }
  }
}

}  // namespace shardplan::server
