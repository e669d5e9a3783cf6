#ifndef SHARDPLAN_SERVER_CALLS_CALL_H_
#define SHARDPLAN_SERVER_CALLS_CALL_H_

#include <grpcpp/support/byte_buffer.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <string>

#include "server/calls/method.h"

namespace shardplan::server {

// Copies nothing. Each slice keeps the reply alive until gRPC has sent it.
grpc::ByteBuffer Borrow(const std::shared_ptr<const Reply>& reply);
std::string Flatten(const grpc::ByteBuffer& buffer);

// A call that goes on after gRPC's thread has returned. It lives until gRPC and
// all who work for it are done with it. A subclass is also gRPC's reactor.
class Call : public std::enable_shared_from_this<Call> {
 public:
  explicit Call(const CallRecord& record) : record_(record) {}
  virtual ~Call() = default;

 protected:
  using Outcome = SharedSearches::Outcome;

  // Comes first. Fails if there is no room even for the call itself.
  absl::Status Open();
  // Has the handler run on the pools, and ends the call with its outcome.
  void Answer(const grpc::ByteBuffer& request);
  // Comes once. After it, the method and all of gRPC's may be gone.
  void End(const Outcome& outcome);
  absl::Status CheckWanted() const;

  // For the reactor's OnCancel and OnDone.
  void Cancel();
  void Close();

  CallRecord record_;
  const BoundHandler handler_ = record_.method().handler;
  const std::chrono::system_clock::time_point deadline_ = record_.deadline();

 private:
  // May take the contents of `reply`, which has none unless `status` is OK.
  virtual void Send(grpc::ByteBuffer& reply, const grpc::Status& status) = 0;

  Reservation overhead_{handler_.memory};
  std::atomic<bool> cancelled_ = false;
  std::shared_ptr<Call> self_;  // gRPC's share.
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_CALL_H_
