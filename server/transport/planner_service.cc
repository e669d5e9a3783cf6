#include "server/transport/planner_service.h"

#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>

#include <deque>
#include <string>

#include "absl/strings/str_cat.h"
#include "server/limits.h"
#include "server/transport/call.h"

namespace shardplan::server {
namespace {

using ::grpc::ByteBuffer;
using ::grpc::CallbackServerContext;
using ::grpc::internal::RpcMethod;

// Registers its methods as generated code does, which however cannot serve a
// unary method as a stream. All get the request as bytes. So its size is
// checked before it is parsed, and one that does not parse gets a proper error.
class PlannerService final : public grpc::Service {
 public:
  PlannerService(const Environment& environment, Capacity& capacity, Log& log,
                 std::atomic<int>& open_calls)
      : environment_(environment),
        capacity_(capacity),
        log_(log),
        open_calls_(open_calls) {
    AddQuick(Define("InferSpmd", HandleInferSpmd, kMaxInferBytes));
    AddQuick(Define("PlanReshard", HandlePlanReshard, kMaxReshardBytes));
    AddQuick(Define("GetServerInfo", HandleGetServerInfo, kMaxServerInfoBytes));
    AddPaced(Define("BatchInferSpmd", HandleBatchInferSpmd, kMaxBatchBytes));
    AddPaced(Define("ListRules", HandleListRules, kMaxListRulesBytes));
    AddPaced(Define("LocateShards", HandleLocateShards, kMaxLocateBytes));
    AddPaced(Define("ListStrategies", ShortWork(HandleListStrategies),
                    kMaxListStrategiesBytes, capacity.searches));
    const Work planning = {HandlePlanGraph, kMaxPlanReplyBytes, environment,
                           capacity, capacity.plan_memory};
    AddPaced(Define("PlanGraph", planning, kMaxPlanBytes, capacity.plans),
             StartPlanCall);
  }

 private:
  Work ShortWork(Handler* handler) const {
    return {handler, kMaxReplyBytes, environment_, capacity_, capacity_.memory};
  }

  const Method& Define(const char* name, Handler* handler,
                       const Limit& max_request_bytes) {
    return Define(name, ShortWork(handler), max_request_bytes, capacity_.turns);
  }

  const Method& Define(const char* name, const Work& work,
                       const Limit& max_request_bytes, WorkerPool& first_pool) {
    return methods_.emplace_back(
        Method{name, work, max_request_bytes, first_pool,
               environment_.metrics.AddMethod(name), log_, open_calls_});
  }

  void AddQuick(const Method& method) {
    Register(method, RpcMethod::NORMAL_RPC,
             new grpc::internal::CallbackUnaryHandler<ByteBuffer, ByteBuffer>(
                 [&method](CallbackServerContext* context,
                           const ByteBuffer* request, ByteBuffer* response) {
                   return StartQuickCall(method, *context, *request, *response);
                 }));
  }

  void AddPaced(const Method& method,
                decltype(StartPacedCall)* start = StartPacedCall) {
    using Streaming =
        grpc::internal::CallbackClientStreamingHandler<ByteBuffer, ByteBuffer>;
    Register(method, RpcMethod::CLIENT_STREAMING,
             new Streaming([&method, start](CallbackServerContext* context,
                                            ByteBuffer* response) {
               return start(method, *context, *response);
             }));
  }

  // Takes over `handler`.
  void Register(const Method& method, RpcMethod::RpcType type,
                grpc::internal::MethodHandler* handler) {
    const auto index = static_cast<int>(paths_.size());
    paths_.push_back(absl::StrCat("/", kPlannerServiceName, "/", method.name));
    AddMethod(new grpc::internal::RpcServiceMethod(paths_.back().c_str(), type,
                                                   nullptr));
    MarkMethodRawCallback(index, handler);
  }

  const Environment& environment_;
  Capacity& capacity_;
  Log& log_;
  std::atomic<int>& open_calls_;
  // Their elements stay where they are.
  std::deque<Method> methods_;
  std::deque<std::string> paths_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakePlannerService(
    const Environment& environment, Capacity& capacity, Log& log,
    std::atomic<int>& open_calls) {
  return std::make_unique<PlannerService>(environment, capacity, log,
                                          open_calls);
}

}  // namespace shardplan::server
