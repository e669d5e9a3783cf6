#ifndef SHARDPLAN_SERVER_TRANSPORT_KEEPALIVE_H_
#define SHARDPLAN_SERVER_TRANSPORT_KEEPALIVE_H_

#include <grpcpp/server_builder.h>

namespace shardplan::server {

// Lets each end of a connection find out by pings that the other is gone.
inline void KeepAlive(grpc::ServerBuilder& builder) {
  // Clients ping during a long call. By default gRPC hangs up on those that do
  // so more often than every 5 minutes.
  builder.AddChannelArgument(
      GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  // A hung client would hold its replies' memory for good, and an idle one that
  // has vanished would hold a file.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_KEEPALIVE_H_
