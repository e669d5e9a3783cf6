// The one adapter between gRPC and the handlers: it checks the request's size,
// picks a thread, runs the reply's parts, and reports the outcome.
#ifndef SHARDPLAN_SERVER_TRANSPORT_CALL_H_
#define SHARDPLAN_SERVER_TRANSPORT_CALL_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/server_callback.h>

#include <atomic>
#include <cstdint>

#include "core/base/limits.h"
#include "server/handlers/handlers.h"
#include "server/metrics/metrics.h"
#include "server/transport/worker_pool.h"

namespace shardplan::server {

struct Method {
  Handler* handler;
  Limit max_request_bytes;
  Limit max_reply_bytes;
  // Smaller requests start on gRPC's own thread: a hand-over to a pool would
  // cost more than they do.
  int64_t inline_bytes;
  // Where the others start. On gRPC's thread and in `pools.turns`, a search
  // gets no further than its first poll: it is then begun again in
  // `pools.searches`.
  WorkerPool& first_pool;
  Pools& pools;
  const Environment& environment;
  MethodMetrics metrics;
  // Calls of any method that went to a pool, counted until their replies have
  // been sent.
  std::atomic<int>& open_calls;
};

// Starts one call. It ends at once, or later on a pool.
grpc::ServerUnaryReactor* StartCall(const Method& method,
                                    grpc::CallbackServerContext& context,
                                    const grpc::ByteBuffer& request,
                                    grpc::ByteBuffer& response);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_CALL_H_
