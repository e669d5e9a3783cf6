// An RPC of the service, and what metrics and the log learn of its calls.
#ifndef SHARDPLAN_SERVER_CALLS_METHOD_H_
#define SHARDPLAN_SERVER_CALLS_METHOD_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <chrono>
#include <string>

#include "core/base/errors.h"
#include "server/calls/execution.h"
#include "server/log/log.h"

namespace shardplan::server {

struct Method {
  const char* name;
  BoundHandler handler;
  Limit max_request_bytes;
  MethodMetrics metrics;
  Log& log;
  // Calls of any method that did not end on gRPC's thread, counted until their
  // replies have been sent.
  std::atomic<int>& open_calls;
};

// Follows one call from its start to its outcome.
class CallRecord {
 public:
  CallRecord(const Method& method, grpc::CallbackServerContext& context)
      : method_(method), context_(context) {
    method.metrics.CallStarted();
  }

  const Method& method() const { return method_; }
  auto deadline() const { return context_.deadline(); }

  absl::Status CheckSize(const grpc::ByteBuffer& request) {
    request_bytes_ = static_cast<int64_t>(request.Length());
    if (request_bytes_ <= method_.max_request_bytes.value) {
      return absl::OkStatus();
    }
    return PastLimit("request", request_bytes_, "bytes",
                     method_.max_request_bytes,
                     absl::StatusCode::kResourceExhausted);
  }

  grpc::Status Conclude(const absl::Status& status) const {
    const double seconds =
        std::chrono::duration<double>(Clock::now() - start_).count();
    if (method_.log.WantsCall(status.code(), seconds)) {
      method_.log.Call(method_.name, context_.peer(), request_bytes_, status,
                       seconds);
    }
    if (!status.ok()) method_.handler.environment.metrics.CountRefusal(status);
    method_.metrics.CallEnded(status.code(), seconds);
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string(status.message())};
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Method& method_;
  grpc::CallbackServerContext& context_;
  const Clock::time_point start_ = Clock::now();
  int64_t request_bytes_ = 0;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_METHOD_H_
