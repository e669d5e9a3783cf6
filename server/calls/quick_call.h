#ifndef SHARDPLAN_SERVER_CALLS_QUICK_CALL_H_
#define SHARDPLAN_SERVER_CALLS_QUICK_CALL_H_

#include <grpcpp/support/server_callback.h>

#include "server/calls/method.h"

namespace shardplan::server {

// For a method that is mostly quick, and has no parts. gRPC has read the
// request. If it is short, the call ends on this thread, as a hand-over to a
// pool would cost more than the work. Such a call is refused only if its reply
// is long and memory is full.
grpc::ServerUnaryReactor* StartQuickCall(const Method& method,
                                         grpc::CallbackServerContext& context,
                                         const grpc::ByteBuffer& request,
                                         grpc::ByteBuffer& response);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_QUICK_CALL_H_
