// The last defence against uploads that never meet the UploadGate: those of the
// quick methods, health and reflection, which gRPC reads before any code here
// knows of them. Left alone, they fill gRPC's buffers, and it then resets the
// calls of the oldest connections, whoever is at fault.
#ifndef SHARDPLAN_SERVER_PROCESS_BREAKER_H_
#define SHARDPLAN_SERVER_PROCESS_BREAKER_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>

#include "server/limits.h"
#include "server/metrics/metrics.h"

namespace shardplan::server {

// What gRPC may buffer, for all connections together.
inline constexpr int64_t kMaxBufferedBytes = 512 * kMiB;

class Breaker {
 public:
  // Counts each connection that it closes as one refusal.
  explicit Breaker(const Metrics& metrics) : metrics_(metrics) {}

  // To be called often. From a quarter of kMaxBufferedBytes on, it notes what
  // each connection has sent. From half on, it returns the most that one has
  // sent since. From three quarters on, if it `may_close`, it closes that one,
  // whose calls end with UNAVAILABLE.
  int64_t Review(int64_t buffered_bytes, bool may_close);

 private:
  const Metrics& metrics_;
  std::optional<std::map<ino_t, int64_t>> sent_before_;  // By socket.
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_PROCESS_BREAKER_H_
