// Runs a handler, and then the parts of its reply, on the worker pools and
// within the memory budget. It knows nothing of gRPC.
#ifndef SHARDPLAN_SERVER_CALLS_EXECUTION_H_
#define SHARDPLAN_SERVER_CALLS_EXECUTION_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"

namespace shardplan::server {

// A handler, with all that it runs on.
struct BoundHandler {
  Handler* function;
  Limit max_reply_bytes;
  const Environment& environment;
  Capacity& capacity;
  Budget& memory;
  // In `capacity.turns`, a search gets no further than its first poll: it is
  // then begun again in `capacity.searches`.
  WorkerPool& first_pool;
};

struct Request {
  std::string bytes;
  Reservation memory;
};

// Whoever waits for the reply: a call, or a search that calls share.
struct Requester {
  WorkerPool::Owner id;  // For Capacity::Flush, once it no longer waits.
  std::function<absl::Status()> check_wanted;
  // Called once, perhaps before Execute returns.
  std::function<void(const absl::StatusOr<std::shared_ptr<Reply>>&)> finish;
};

void Execute(const BoundHandler& handler, Request request, Requester requester);

using Computation = absl::FunctionRef<absl::Status(const Stop&)>;

// Returns the outcome of `compute`, or nothing if it gets as far as a poll.
inline std::optional<absl::Status> RunIfShort(Computation compute) {
  bool too_long = false;
  absl::Status status = compute(Stop([&too_long] {
    too_long = true;
    return absl::AbortedError("");
  }));
  if (too_long && !status.ok()) return std::nullopt;
  return status;
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_EXECUTION_H_
