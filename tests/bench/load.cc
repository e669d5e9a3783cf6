#include "tests/bench/load.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>

#include "core/base/status_macros.h"
#include "tests/bench/connection.h"

namespace shardplan::bench {
namespace {

constexpr int kMaxConnections = 4;
constexpr int kPatienceMilliseconds = 60'000;

// Sends what is queued, waits for a reply, and reads all that has come.
absl::Status Exchange(std::deque<Connection>& connections) {
  std::vector<pollfd> sockets;
  for (Connection& connection : connections) {
    RETURN_IF_ERROR(connection.Flush());
    sockets.push_back({.fd = connection.socket(), .events = POLLIN});
  }
  const auto ready = TEMP_FAILURE_RETRY(
      poll(sockets.data(), sockets.size(), kPatienceMilliseconds));
  if (ready < 0) return absl::ErrnoToStatus(errno, "cannot wait for replies");
  if (ready == 0) return absl::DeadlineExceededError("the server fell silent");
  for (size_t i = 0; i < sockets.size(); ++i) {
    if (sockets[i].revents != 0) RETURN_IF_ERROR(connections[i].Receive());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SendLoad(absl::string_view address, const Load& load,
                      int64_t calls) {
  absl::Status status;
  int64_t started = 0;
  int64_t ended = 0;
  const auto start_next = [&](Connection& connection) {
    if (!status.ok() || started >= calls) return;
    connection.StartCall(load.requests[started++ % load.requests.size()]);
  };
  const auto on_reply = [&](Connection& connection,
                            const absl::StatusOr<absl::string_view>& reply) {
    ++ended;
    status.Update(reply.status());
    if (reply.ok() && load.check_reply) status.Update(load.check_reply(*reply));
    start_next(connection);
  };

  std::deque<Connection> connections;
  for (int i = 0; i < std::min(load.calls_in_flight, kMaxConnections); ++i) {
    connections.emplace_back("/shardplan.v1.ShardPlanner/" + load.rpc,
                             on_reply);
    RETURN_IF_ERROR(connections.back().Open(address));
  }
  for (int i = 0; i < load.calls_in_flight; ++i) {
    start_next(connections[i % connections.size()]);
  }
  while (status.ok() && ended < calls) RETURN_IF_ERROR(Exchange(connections));
  return status;
}

}  // namespace shardplan::bench
