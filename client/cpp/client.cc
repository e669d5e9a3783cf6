#include "shardplan/client.h"

#include "absl/strings/str_cat.h"
#include "client/cpp/connection.h"
#include "google/protobuf/wrappers.pb.h"

namespace shardplan {
namespace {

constexpr char kService[] = "shardplan.v1.ShardPlanner";

constexpr absl::Duration kDefaultTimeout = absl::Seconds(30);
// A plan may be large, and may queue behind those of other ranks.
constexpr absl::Duration kDefaultPlanTimeout = absl::Minutes(10);

template <typename Response>
absl::StatusOr<Response> Call(const Connection& connection,
                              absl::string_view method,
                              const google::protobuf::MessageLite& request,
                              const CallOptions& options,
                              absl::Duration default_timeout = kDefaultTimeout,
                              absl::string_view service = kService) {
  const absl::Duration timeout = options.timeout.value_or(
      connection.options().timeout.value_or(default_timeout));
  Response response;
  absl::Status status = connection.Call(absl::StrCat("/", service, "/", method),
                                        request, timeout, response);
  if (!status.ok()) return status;
  return response;
}

}  // namespace

Client::Client(const std::string& target, const ClientOptions& options)
    : connection_(std::make_shared<Connection>(target, options)) {}

absl::Status Client::status() const { return connection_->status(); }

absl::StatusOr<v1::InferSpmdResponse> Client::InferSpmd(
    const v1::InferSpmdRequest& request, const CallOptions& options) const {
  return Call<v1::InferSpmdResponse>(*connection_, "InferSpmd", request,
                                     options);
}

absl::StatusOr<v1::BatchInferSpmdResponse> Client::BatchInferSpmd(
    const v1::BatchInferSpmdRequest& request,
    const CallOptions& options) const {
  return Call<v1::BatchInferSpmdResponse>(*connection_, "BatchInferSpmd",
                                          request, options);
}

absl::StatusOr<v1::LocateShardsResponse> Client::LocateShards(
    const v1::LocateShardsRequest& request, const CallOptions& options) const {
  return Call<v1::LocateShardsResponse>(*connection_, "LocateShards", request,
                                        options);
}

absl::StatusOr<v1::PlanReshardResponse> Client::PlanReshard(
    const v1::PlanReshardRequest& request, const CallOptions& options) const {
  return Call<v1::PlanReshardResponse>(*connection_, "PlanReshard", request,
                                       options);
}

absl::StatusOr<v1::ListStrategiesResponse> Client::ListStrategies(
    const v1::ListStrategiesRequest& request,
    const CallOptions& options) const {
  return Call<v1::ListStrategiesResponse>(*connection_, "ListStrategies",
                                          request, options);
}

absl::StatusOr<v1::PlanGraphResponse> Client::PlanGraph(
    const v1::PlanGraphRequest& request, const CallOptions& options) const {
  return Call<v1::PlanGraphResponse>(*connection_, "PlanGraph", request,
                                     options, kDefaultPlanTimeout);
}

absl::StatusOr<v1::PlanJobResponse> Client::PlanJob(
    const v1::PlanJobRequest& request, const CallOptions& options) const {
  return Call<v1::PlanJobResponse>(*connection_, "PlanJob", request, options,
                                   kDefaultPlanTimeout);
}

absl::StatusOr<v1::ListRulesResponse> Client::ListRules(
    const v1::ListRulesRequest& request, const CallOptions& options) const {
  return Call<v1::ListRulesResponse>(*connection_, "ListRules", request,
                                     options);
}

absl::StatusOr<v1::GetServerInfoResponse> Client::GetServerInfo(
    const v1::GetServerInfoRequest& request, const CallOptions& options) const {
  return Call<v1::GetServerInfoResponse>(*connection_, "GetServerInfo", request,
                                         options);
}

absl::StatusOr<bool> Client::IsServing(const CallOptions& options) const {
  // On the wire, Health's messages are these two. Its own generated code would
  // clash with that of a program that links it too.
  google::protobuf::StringValue service;
  service.set_value(kService);
  const auto health = Call<google::protobuf::Int32Value>(
      *connection_, "Check", service, options, kDefaultTimeout,
      "grpc.health.v1.Health");
  if (!health.ok()) return health.status();
  constexpr int kServing = 1;
  return health->value() == kServing;
}

}  // namespace shardplan
