// A bare gRPC client for one method, over one loopback HTTP/2 connection.
//
// gRPC's own client spends as much on a call as a server does, and writes each
// call apart. A server that it drives sleeps between calls, and the cost of
// waking it would blur the difference between two servers.
#ifndef SHARDPLAN_TESTS_BENCH_CONNECTION_H_
#define SHARDPLAN_TESTS_BENCH_CONNECTION_H_

#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

struct nghttp2_session;

namespace shardplan::bench {

class Connection {
 public:
  // Takes a call's serialized reply, or its failure. May start another call.
  using OnReply = std::function<void(Connection& connection,
                                     const absl::StatusOr<absl::string_view>&)>;

  // `path` is "/package.Service/Method".
  Connection(std::string path, OnReply on_reply);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // `address` is 127.0.0.1:PORT.
  absl::Status Open(absl::string_view address);
  int socket() const { return socket_; }

  // Queues a call with a serialized request.
  void StartCall(absl::string_view request);
  // Sends all that is queued, in one write.
  absl::Status Flush();
  // Reads once, and runs `on_reply` for each call that has ended.
  absl::Status Receive();

 private:
  struct Call {
    std::string request;  // Both have gRPC's length prefix.
    std::string reply;
    size_t sent_bytes = 0;
    std::string grpc_status;
    std::string grpc_message;
  };
  struct Callbacks;

  const std::string path_;
  const OnReply on_reply_;
  int socket_ = -1;
  nghttp2_session* session_ = nullptr;
  std::unordered_map<int32_t, Call> calls_;  // By stream id.
};

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_CONNECTION_H_
