#include "server/transport/grpc_endpoint.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <limits>
#include <vector>

#include "absl/time/clock.h"
#include "core/base/status_macros.h"
#include "server/calls/planner_service.h"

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

// For gRPC, the largest int means no limit.
int Saturate(int64_t number) {
  return static_cast<int>(
      std::min<int64_t>(number, std::numeric_limits<int>::max()));
}

void SetConnectionAge(absl::Duration max_age, grpc::ServerBuilder& builder) {
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                             Saturate(absl::ToInt64Milliseconds(max_age)));
  // A plan may take any time, and would start again if it were cut.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_GRACE_MS,
                             std::numeric_limits<int>::max());
}

// Lets each end of a connection find out by pings that the other is gone.
void KeepAlive(grpc::ServerBuilder& builder) {
  // Clients ping during a long call. By default gRPC hangs up on those that do
  // so more often than every 5 minutes.
  builder.AddChannelArgument(
      GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  // A hung client would hold its replies' memory for good, and an idle one that
  // has vanished would hold a file.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

void BoundBuffers(const Capacity& capacity, grpc::ServerBuilder& builder) {
  // gRPC applies its size limit only after buffering and inflating a message.
  // So a quota bounds the buffers, compression is off, and each method applies
  // its own limit, with an error that names it. gRPC's limit is for health and
  // reflection, which would make several copies of whatever they were sent.
  builder.SetMaxReceiveMessageSize(kMaxPlanBytes.value + 4 * kMiB);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxBufferedBytes));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  // A request that waits unread gets no further than its first window, of
  // 64 KiB. Probing the bandwidth would widen that to many megabytes.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
  // A client holds back whatever passes this limit, health checks included. So
  // it leaves streams to spare beside all the calls that memory can keep open.
  constexpr int kSpareStreams = 1024;
  builder.AddChannelArgument(
      GRPC_ARG_MAX_CONCURRENT_STREAMS,
      Saturate(capacity.memory.limit_bytes() / kBytesPerCall + kSpareStreams));
}

// Reflection adds itself to every server of the process, as a plugin.
class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>*
                         plugins) override {
    plugins->clear();
  }
};

// Starts a server that reports SERVING, and notes the port that it has bound.
absl::StatusOr<std::unique_ptr<grpc::Server>> Listen(
    absl::string_view flag, const std::optional<tls::Pems>& pems,
    grpc::ServerBuilder& builder, Address& address) {
  absl::Status failure = CannotListen(flag, address);
  builder.AddListeningPort(address.ToString(), Credentials(pems),
                           &address.port);
  KeepAlive(builder);
  // Otherwise two servers silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Each costs time on every call. Calls check their own deadlines.
  for (const char* unused :
       {GRPC_ARG_ENABLE_CHANNELZ, GRPC_ARG_ENABLE_DEADLINE_CHECKS,
        GRPC_ARG_ENABLE_PER_MESSAGE_COMPRESSION,
        GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION}) {
    builder.AddChannelArgument(unused, 0);
  }
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return failure;
  server->GetHealthCheckService()->SetServingStatus(kPlannerServiceName, true);
  return server;
}

}  // namespace

GrpcEndpoint::GrpcEndpoint() = default;

GrpcEndpoint::~GrpcEndpoint() {
  // Without a deadline, this would wait for watchers.
  if (health_server_)
    health_server_->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<std::unique_ptr<GrpcEndpoint>> GrpcEndpoint::Start(
    const Options& options, const Environment& environment, Capacity& capacity,
    Log& log) {
  std::unique_ptr<GrpcEndpoint> endpoint(new GrpcEndpoint);
  endpoint->address_ = options.listen;
  endpoint->health_address_ = options.health_listen;

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  endpoint->service_ = AddPlannerService(environment, capacity, log,
                                         endpoint->open_calls_, builder);
  SetConnectionAge(options.max_connection_age, builder);
  BoundBuffers(capacity, builder);
  ASSIGN_OR_RETURN(endpoint->server_, Listen("--listen", options.tls, builder,
                                             endpoint->address_));
  if (options.health_listen) RETURN_IF_ERROR(endpoint->StartHealthPort());
  return endpoint;
}

absl::Status GrpcEndpoint::StartHealthPort() {
  grpc::ServerBuilder builder;
  builder.SetOption(std::make_unique<NoPlugins>());
  // gRPC starts no server without a service besides health.
  unimplemented_ = std::make_unique<grpc::CallbackGenericService>();
  builder.RegisterCallbackGenericService(unimplemented_.get());
  // Anyone may call here, so nobody gets to take much memory.
  builder.SetMaxReceiveMessageSize(kKiB);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(32 * kMiB));
  ASSIGN_OR_RETURN(health_server_, Listen("--health_listen", std::nullopt,
                                          builder, *health_address_));
  return absl::OkStatus();
}

void GrpcEndpoint::Drain(absl::Duration delay, absl::Duration grace) {
  constexpr std::chrono::milliseconds kPollInterval(10);
  server_->GetHealthCheckService()->Shutdown();
  if (health_server_) health_server_->GetHealthCheckService()->Shutdown();
  absl::SleepFor(delay);

  // This cancels a quick call whose request is still arriving, as no handler
  // knows of it yet. Clients repeat it on another replica.
  const std::future<void> shutdown = std::async(std::launch::async, [&] {
    server_->Shutdown(absl::ToChronoTime(absl::Now() + grace));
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
