#include "shardplan/client.h"

#include <limits>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "grpcpp/client_context.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"
#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan {
namespace {

using Stub = v1::ShardPlanner::Stub;

constexpr absl::Duration kDefaultTimeout = absl::Seconds(30);
// A plan may be large, and may queue behind those of other ranks.
constexpr absl::Duration kDefaultPlanTimeout = absl::Minutes(10);

// The service is stateless, so every call is safe to repeat.
constexpr char kServiceConfig[] = R"({
  "methodConfig": [{
    "name": [{"service": "shardplan.v1.ShardPlanner"}],
    "retryPolicy": {
      "maxAttempts": 5,
      "initialBackoff": "0.2s",
      "maxBackoff": "2s",
      "backoffMultiplier": 2,
      "retryableStatusCodes": ["UNAVAILABLE"]
    }
  }]
})";

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& target) {
  grpc::ChannelArguments arguments;
  arguments.SetServiceConfigJSON(kServiceConfig);
  // Sizes are the server's to limit. By default gRPC refuses replies over
  // 4 MiB, and silently stops retrying requests over 256 KiB.
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_PER_RPC_RETRY_BUFFER_SIZE,
                   std::numeric_limits<int>::max());
  // A retry helps only if the channel has tried to reconnect since the last
  // one. The default wait starts at 1 s and grows to 2 minutes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

class Client::Connection {
 public:
  Connection(const std::string& target, const ClientOptions& options)
      : stub_(v1::ShardPlanner::NewStub(OpenChannel(target))),
        timeout_(options.timeout) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(
      grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                   Response*),
      const Request& request, const CallOptions& options,
      absl::Duration default_timeout = kDefaultTimeout) const {
    const absl::Duration timeout =
        options.timeout.value_or(timeout_.value_or(default_timeout));
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    Response response;
    const grpc::Status status = (*stub_.*method)(&context, request, &response);
    if (status.ok()) return response;
    // The two libraries number their codes alike.
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()),
                        status.error_message());
  }

 private:
  std::unique_ptr<Stub> stub_;
  std::optional<absl::Duration> timeout_;
};

Client::Client(const std::string& target, const ClientOptions& options)
    : connection_(std::make_shared<Connection>(target, options)) {}

absl::StatusOr<v1::InferSpmdResponse> Client::InferSpmd(
    const v1::InferSpmdRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::InferSpmd, request, options);
}

absl::StatusOr<v1::BatchInferSpmdResponse> Client::BatchInferSpmd(
    const v1::BatchInferSpmdRequest& request,
    const CallOptions& options) const {
  return connection_->Call(&Stub::BatchInferSpmd, request, options);
}

absl::StatusOr<v1::LocateShardsResponse> Client::LocateShards(
    const v1::LocateShardsRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::LocateShards, request, options);
}

absl::StatusOr<v1::PlanReshardResponse> Client::PlanReshard(
    const v1::PlanReshardRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::PlanReshard, request, options);
}

absl::StatusOr<v1::ListStrategiesResponse> Client::ListStrategies(
    const v1::ListStrategiesRequest& request,
    const CallOptions& options) const {
  return connection_->Call(&Stub::ListStrategies, request, options);
}

absl::StatusOr<v1::PlanGraphResponse> Client::PlanGraph(
    const v1::PlanGraphRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::PlanGraph, request, options,
                           kDefaultPlanTimeout);
}

absl::StatusOr<v1::ListRulesResponse> Client::ListRules(
    const v1::ListRulesRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::ListRules, request, options);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo(
    const v1::GetServerInfoRequest& request, const CallOptions& options) const {
  return connection_->Call(&Stub::GetServerInfo, request, options);
}

}  // namespace shardplan
