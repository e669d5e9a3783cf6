#include "server/transport/grpc_endpoint.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>

#include <chrono>
#include <future>

#include "absl/time/clock.h"
#include "server/limits.h"
#include "server/transport/call.h"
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

}  // namespace

GrpcEndpoint::GrpcEndpoint() = default;
GrpcEndpoint::~GrpcEndpoint() = default;

absl::StatusOr<std::unique_ptr<GrpcEndpoint>> GrpcEndpoint::Start(
    const Address& address, const Environment& environment, Pools& pools) {
  std::unique_ptr<GrpcEndpoint> endpoint(new GrpcEndpoint);
  endpoint->address_ = address;
  endpoint->service_ = std::make_unique<PlannerService>(environment, pools,
                                                        endpoint->open_calls_);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  builder.RegisterService(endpoint->service_.get());
  builder.AddListeningPort(address.ToString(),
                           grpc::InsecureServerCredentials(),
                           &endpoint->address_.port);
  // Otherwise two servers silently share a port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // gRPC applies its size limit only after buffering and inflating a message.
  // So a quota bounds the buffers, compression is off, and each method applies
  // its own limit, with an error that names it.
  builder.SetMaxReceiveMessageSize(-1);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(1024 * kMiB));
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  // Each costs time on every call. Nothing serves channelz, and calls check
  // their own deadlines.
  for (const char* unused :
       {GRPC_ARG_ENABLE_CHANNELZ, GRPC_ARG_ENABLE_DEADLINE_CHECKS,
        GRPC_ARG_ENABLE_PER_MESSAGE_COMPRESSION,
        GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION}) {
    builder.AddChannelArgument(unused, 0);
  }

  endpoint->server_ = builder.BuildAndStart();
  if (endpoint->server_ == nullptr) return CannotListen("--listen", address);
  endpoint->server_->GetHealthCheckService()->SetServingStatus(
      Planner::service_full_name(), true);
  return endpoint;
}

void GrpcEndpoint::Drain(absl::Duration grace) {
  server_->GetHealthCheckService()->Shutdown();
  const std::future<void> shutdown = std::async(std::launch::async, [&] {
    server_->Shutdown(absl::ToChronoTime(absl::Now() + grace));
  });
  // Shutdown also waits for health watchers, and for idle clients to answer its
  // goodbye, which they may not even read. So once the last reply has had time
  // to arrive, the connections that remain are closed.
  constexpr absl::Duration kLinger = absl::Seconds(1);
  constexpr std::chrono::milliseconds kPollInterval(10);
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
