// Limits how many requests that may be long are read at once.
//
// gRPC buffers a message whole before it tells its size, and when its quota is
// used up it resets calls of any connection. So a few uploads at a time get a
// slot, and flow control keeps the others at their senders.
#ifndef SHARDPLAN_SERVER_CAPACITY_UPLOAD_QUEUE_H_
#define SHARDPLAN_SERVER_CAPACITY_UPLOAD_QUEUE_H_

#include <chrono>
#include <functional>
#include <list>
#include <mutex>

#include "absl/status/status.h"

namespace shardplan::server {

// Thread-safe.
class UploadQueue {
 public:
  using Clock = std::chrono::steady_clock;
  using Id = const void*;

  struct Options {
    int slots;
    int max_waiting;
    Clock::duration patience;
  };

  explicit UploadQueue(const Options& options) : options_(options) {}

  // Refuses the upload, or calls `begin_reading` now or later, under no lock.
  absl::Status Enter(Id id, std::function<void()> begin_reading);
  // Returns whether the upload was still waiting. If so, it never begins.
  bool Leave(Id id);

  // To be called often. If uploads wait and no slot has changed hands for
  // `patience`, the oldest loses its slot but goes on, as its sender may have
  // stalled. Only one does, since all may be slow because they are long.
  void PassStalled(Clock::time_point now);

 private:
  struct Upload {
    Id id;
    std::function<void()> begin_reading;
  };

  // Unlocks, and begins the next upload if a slot is free.
  void Admit(std::unique_lock<std::mutex> lock);

  const Options options_;
  std::mutex mutex_;
  std::list<Upload> waiting_;
  std::list<Id> reading_;  // Those with a slot, the oldest first.
  Clock::time_point last_admitted_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_UPLOAD_QUEUE_H_
