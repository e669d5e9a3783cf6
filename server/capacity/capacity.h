// All that calls compete for: threads, places in queues, and memory.
#ifndef SHARDPLAN_SERVER_CAPACITY_CAPACITY_H_
#define SHARDPLAN_SERVER_CAPACITY_CAPACITY_H_

#include <cstdint>

#include "server/capacity/budget.h"
#include "server/capacity/shared_searches.h"
#include "server/capacity/upload_queue.h"
#include "server/capacity/worker_pool.h"
#include "server/constants/limits.h"

namespace shardplan::server {

// With less, the longest legal request would never find room.
inline constexpr int64_t kLeastWorkMemoryBytes = 4 * kMaxPlanBytes.value;

// About what gRPC and the server keep for an open call.
inline constexpr int64_t kBytesPerCall = 32 * kKiB;
// What gRPC may buffer, for all connections together.
inline constexpr int64_t kMaxBufferedBytes = 512 * kMiB;

struct Capacity {
  struct Options {
    int workers;
    int plan_workers;
    int max_queued_calls;
    int max_queued_plans;
    int64_t work_memory_bytes;
    int64_t plan_cache_bytes;
  };

  explicit Capacity(const Options& options);

  // Runs the owner's queued tasks now: see WorkerPool::Flush.
  void Flush(WorkerPool::Owner owner);

  // Requests, what is made of them, and replies until they are sent.
  Budget memory;
  // A share that leaves other calls some room.
  Budget plan_memory;
  // A share of that, so that plans in the queue cannot starve those at work.
  Budget plan_request_memory;
  // Less than any share that it comes from, so that up to here a call succeeds
  // on an idle server.
  const int64_t most_bytes_per_call;

  Budget plan_cache_memory;
  SharedSearches plan_searches;
  // Apart, so that plans hold up no other call.
  UploadQueue plan_uploads;
  UploadQueue other_uploads;

  // Work waits only behind work of its own scale. The pools come last, as their
  // tasks use the rest.

  // Milliseconds: long requests, and the parts of long replies.
  WorkerPool turns;
  // Up to seconds: searches for one op or one reshard.
  WorkerPool searches;
  // Up to minutes: whole graphs.
  WorkerPool plans;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_CAPACITY_H_
