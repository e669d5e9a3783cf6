// The one adapter between gRPC and the handlers: it reads the request, checks
// its size, has it answered or refused, and reports the outcome.
#ifndef SHARDPLAN_SERVER_TRANSPORT_CALL_H_
#define SHARDPLAN_SERVER_TRANSPORT_CALL_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <atomic>

#include "core/base/limits.h"
#include "server/log/log.h"
#include "server/metrics/metrics.h"
#include "server/transport/job.h"

namespace shardplan::server {

struct Method {
  const char* name;
  Work work;
  Limit max_request_bytes;
  WorkerPool& first_pool;
  MethodMetrics metrics;
  Log& log;
  // Calls of any method that did not end on gRPC's thread, counted until their
  // replies have been sent.
  std::atomic<int>& open_calls;
};

// For a method that is mostly quick, and has no parts. gRPC has read the
// request. If it is short, the call ends on this thread, as a hand-over to a
// pool would cost more than the work. Such a call is refused only if its reply
// is long and memory is full.
grpc::ServerUnaryReactor* StartQuickCall(const Method& method,
                                         grpc::CallbackServerContext& context,
                                         const grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response);

// The other methods are served as if the client streamed its one message. That
// is the same on the wire, and lets the request wait at the UploadGate.
using PacedReactor = grpc::ServerReadReactor<grpc::ByteBuffer>;
PacedReactor* StartPacedCall(const Method& method,
                             grpc::CallbackServerContext& context,
                             grpc::ByteBuffer& response);
// The same, but equal requests share one search and its reply.
PacedReactor* StartPlanCall(const Method& method,
                            grpc::CallbackServerContext& context,
                            grpc::ByteBuffer& response);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_CALL_H_
