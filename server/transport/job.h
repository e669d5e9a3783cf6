// Runs a handler, and then the parts of its reply, on the worker pools and
// within the memory budget. It knows nothing of gRPC.
#ifndef SHARDPLAN_SERVER_TRANSPORT_JOB_H_
#define SHARDPLAN_SERVER_TRANSPORT_JOB_H_

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"

namespace shardplan::server {

// What a method's jobs have in common.
struct Work {
  Handler* handler;
  Limit max_reply_bytes;
  const Environment& environment;
  Capacity& capacity;
  Budget& memory;
};

struct Request {
  std::string bytes;
  Ticket memory;
};

// Whoever waits for a job: a call, or a search that calls share.
struct JobOwner {
  WorkerPool::Owner id;  // For Capacity::Flush, once it no longer waits.
  std::function<absl::Status()> check_wanted;
  // Called once, perhaps before StartJob returns.
  std::function<void(const absl::StatusOr<std::shared_ptr<Reply>>&)> finish;
};

// In `capacity.turns`, a search gets no further than its first poll: it is then
// begun again in `capacity.searches`.
void StartJob(const Work& work, WorkerPool& first_pool, Request request,
              JobOwner owner);

// Returns the outcome of `step`, or nothing if it gets as far as a poll.
inline std::optional<absl::Status> RunIfShort(
    absl::FunctionRef<absl::Status(const Stop&)> step) {
  bool too_long = false;
  absl::Status status = step(Stop([&too_long] {
    too_long = true;
    return absl::AbortedError("");
  }));
  if (too_long && !status.ok()) return std::nullopt;
  return status;
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_JOB_H_
