#include "server/calls/planner_service.h"

#include <grpcpp/server_builder.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/calls/plan_call.h"
#include "server/calls/quick_call.h"
#include "server/codec/sort_maps.h"
#include "server/constants/limits.h"
#include "shardplan/v1/service.grpc.pb.h"

namespace shardplan::server {
namespace {

using ::grpc::ByteBuffer;
using ::grpc::CallbackServerContext;
using ::grpc::ServerUnaryReactor;
using Rpc = v1::ShardPlanner;

// All methods get the request as bytes. So its size is checked before it is
// parsed, and one that does not parse gets a proper error. Only the generic API
// lets a request wait unread, but it is too costly for the quick methods.
using LongMethods = Rpc::WithGenericMethod_BatchInferSpmd<
    Rpc::WithGenericMethod_ListRules<Rpc::WithGenericMethod_LocateShards<
        Rpc::WithGenericMethod_ListStrategies<Rpc::WithGenericMethod_PlanGraph<
            Rpc::WithGenericMethod_PlanJob<Rpc::Service>>>>>>;
using AllMethods =
    Rpc::WithRawCallbackMethod_InferSpmd<Rpc::WithRawCallbackMethod_PlanReshard<
        Rpc::WithRawCallbackMethod_GetServerInfo<LongMethods>>>;

class PlannerService final : public AllMethods,
                             public grpc::CallbackGenericService {
 public:
  PlannerService(const Environment& environment, Capacity& capacity, Log& log,
                 std::atomic<int>& open_calls)
      : environment_(environment),
        capacity_(capacity),
        log_(log),
        open_calls_(open_calls) {}

 private:
  ServerUnaryReactor* InferSpmd(CallbackServerContext* context,
                                const ByteBuffer* request,
                                ByteBuffer* response) override {
    return StartQuickCall(infer_, *context, *request, *response);
  }
  ServerUnaryReactor* PlanReshard(CallbackServerContext* context,
                                  const ByteBuffer* request,
                                  ByteBuffer* response) override {
    return StartQuickCall(reshard_, *context, *request, *response);
  }
  ServerUnaryReactor* GetServerInfo(CallbackServerContext* context,
                                    const ByteBuffer* request,
                                    ByteBuffer* response) override {
    return StartQuickCall(info_, *context, *request, *response);
  }

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* context) override {
    const auto is_called = [context](const Method& method) {
      return context->method() ==
             absl::StrCat("/", kPlannerServiceName, "/", method.name);
    };
    for (const auto& [method, sort_maps] : plan_methods_) {
      if (!is_called(method)) continue;
      return std::make_shared<PlanCall>(CallRecord(method, *context),
                                        capacity_.plan_uploads, sort_maps)
          ->Start();
    }
    for (const Method& method : long_methods_) {
      if (!is_called(method)) continue;
      return std::make_shared<LongCall>(CallRecord(method, *context),
                                        capacity_.other_uploads)
          ->Start();
    }
    return CallbackGenericService::CreateReactor(context);  // UNIMPLEMENTED.
  }

  Method Define(const char* name, const BoundHandler& handler,
                const Limit& max_request_bytes) const {
    return {name,
            handler,
            max_request_bytes,
            environment_.metrics.AddMethod(name),
            log_,
            open_calls_};
  }
  BoundHandler Bind(server::Handler* handler, WorkerPool& first_pool) const {
    return {handler,   kMaxReplyBytes,   environment_,
            capacity_, capacity_.memory, first_pool};
  }
  BoundHandler Bind(server::Handler* handler) const {
    return Bind(handler, capacity_.turns);
  }
  BoundHandler BindPlan(server::Handler* handler) const {
    return {handler,   kMaxPlanReplyBytes,    environment_,
            capacity_, capacity_.plan_memory, capacity_.plans};
  }

  const Environment& environment_;
  Capacity& capacity_;
  Log& log_;
  std::atomic<int>& open_calls_;

  const Method infer_ =
      Define("InferSpmd", Bind(HandleInferSpmd), kMaxInferBytes);
  const Method reshard_ =
      Define("PlanReshard", Bind(HandlePlanReshard), kMaxReshardBytes);
  const Method info_ =
      Define("GetServerInfo", Bind(HandleGetServerInfo), kMaxServerInfoBytes);
  const Method long_methods_[4] = {
      Define("BatchInferSpmd", Bind(HandleBatchInferSpmd), kMaxBatchBytes),
      Define("ListRules", Bind(HandleListRules), kMaxListRulesBytes),
      Define("LocateShards", Bind(HandleLocateShards), kMaxLocateBytes),
      Define("ListStrategies", Bind(HandleListStrategies, capacity_.searches),
             kMaxListStrategiesBytes)};
  const std::pair<Method, PlanCall::SortMaps*> plan_methods_[2] = {
      {Define("PlanGraph", BindPlan(HandlePlanGraph), kMaxPlanBytes),
       SortGraphMaps},
      {Define("PlanJob", BindPlan(HandlePlanJob), kMaxJobBytes), SortJobMaps}};
};

}  // namespace

std::unique_ptr<grpc::Service> AddPlannerService(const Environment& environment,
                                                 Capacity& capacity, Log& log,
                                                 std::atomic<int>& open_calls,
                                                 grpc::ServerBuilder& builder) {
  auto service =
      std::make_unique<PlannerService>(environment, capacity, log, open_calls);
  builder.RegisterService(service.get());
  builder.RegisterCallbackGenericService(service.get());
  return service;
}

}  // namespace shardplan::server
