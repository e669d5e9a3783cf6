#include "server/transport/grpc_endpoint.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <limits>

#include "absl/time/clock.h"
#include "core/base/status_macros.h"
#include "server/limits.h"
#include "server/transport/call.h"
#include "server/transport/uploads.h"
#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan::server {
namespace {

using Planner = v1::ShardPlanner;

// Raw methods get the request as bytes. So its size is checked before it is
// parsed, and one that does not parse gets a proper error.
using RawService = Planner::WithRawCallbackMethod_InferSpmd<
    Planner::WithRawCallbackMethod_BatchInferSpmd<
        Planner::WithRawCallbackMethod_ListRules<
            Planner::WithRawCallbackMethod_GetServerInfo<
                Planner::WithRawCallbackMethod_LocateShards<
                    Planner::WithRawCallbackMethod_PlanReshard<
                        Planner::WithRawCallbackMethod_ListStrategies<
                            Planner::WithRawCallbackMethod_PlanGraph<
                                Planner::Service>>>>>>>>;

// Overrides the RPC `name` to run Handle<name>.
#define SHARDPLAN_METHOD(name, max_request_bytes, max_reply_bytes,      \
                         inline_bytes, first_pool)                      \
  const Method name##_ = {                                              \
      Handle##name,      max_request_bytes,                             \
      max_reply_bytes,   inline_bytes,                                  \
      pools_.first_pool, pools_,                                        \
      environment_,      environment_.metrics.AddMethod(#name),         \
      open_calls_};                                                     \
  grpc::ServerUnaryReactor* name(grpc::CallbackServerContext* context,  \
                                 const grpc::ByteBuffer* request,       \
                                 grpc::ByteBuffer* response) override { \
    return StartCall(name##_, *context, *request, *response);           \
  }

class PlannerService final : public RawService {
 public:
  PlannerService(const Environment& environment, Pools& pools,
                 std::atomic<int>& open_calls)
      : environment_(environment), pools_(pools), open_calls_(open_calls) {}

 private:
  const Environment& environment_;
  Pools& pools_;
  std::atomic<int>& open_calls_;

  // NOLINTBEGIN(readability-identifier-naming): members take the RPC's name.
  SHARDPLAN_METHOD(InferSpmd, kMaxInferBytes, kMaxReplyBytes, 4 * kKiB, turns)
  SHARDPLAN_METHOD(BatchInferSpmd, kMaxBatchBytes, kMaxReplyBytes, 64 * kKiB,
                   turns)
  SHARDPLAN_METHOD(GetServerInfo, kMaxServerInfoBytes, kMaxReplyBytes, kKiB,
                   turns)
  SHARDPLAN_METHOD(PlanReshard, kMaxReshardBytes, kMaxReplyBytes, 4 * kKiB,
                   turns)
  // A short request to these can ask for a long reply.
  SHARDPLAN_METHOD(ListRules, kMaxListRulesBytes, kMaxReplyBytes, 0, turns)
  SHARDPLAN_METHOD(LocateShards, kMaxLocateBytes, kMaxReplyBytes, 0, turns)
  SHARDPLAN_METHOD(ListStrategies, kMaxListStrategiesBytes, kMaxReplyBytes, 0,
                   searches)
  SHARDPLAN_METHOD(PlanGraph, kMaxPlanBytes, kMaxPlanReplyBytes, 0, plans)
  // NOLINTEND(readability-identifier-naming)
};

#undef SHARDPLAN_METHOD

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
  // Clients ping during a long call, to notice a machine that has vanished. By
  // default gRPC hangs up on those that do so more often than every 5 minutes.
  builder.AddChannelArgument(
      GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
      Milliseconds(absl::Seconds(5)));
}

}  // namespace

GrpcEndpoint::GrpcEndpoint() = default;
GrpcEndpoint::~GrpcEndpoint() = default;

absl::StatusOr<std::unique_ptr<GrpcEndpoint>> GrpcEndpoint::Start(
    const Options& options, const Environment& environment, Pools& pools) {
  std::unique_ptr<GrpcEndpoint> endpoint(new GrpcEndpoint);
  endpoint->address_ = options.listen;
  endpoint->service_ = std::make_unique<PlannerService>(environment, pools,
                                                        endpoint->open_calls_);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(endpoint->service_.get());
  builder.AddListeningPort(options.listen.ToString(), Credentials(options.tls),
                           &endpoint->address_.port);
  SetConnectionLifetime(options.max_connection_age, builder);
  // Otherwise two servers silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // gRPC applies its size limit only after buffering and inflating a message.
  // So a quota bounds the buffers, compression is off, and each method applies
  // its own limit, with an error that names it.
  builder.SetMaxReceiveMessageSize(-1);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(1024 * kMiB));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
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
      Planner::service_full_name(), true);
  if (options.health_listen.has_value()) {
    ASSIGN_OR_RETURN(endpoint->health_,
                     HealthEndpoint::Start(*options.health_listen,
                                           Planner::service_full_name()));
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
