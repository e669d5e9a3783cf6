#include "server/capacity/capacity.h"

#include <chrono>

namespace shardplan::server {
namespace {

constexpr UploadQueue::Options kUploads = {
    .slots = 3,
    .max_waiting = 4096,
    .patience = std::chrono::milliseconds(500)};
// The other half is for those of quick methods, and for the first 64 KiB of
// each request that waits. Past that, gRPC resets calls and the clients repeat
// them.
static_assert(kUploads.slots * (kMaxPlanBytes.value + kMaxBatchBytes.value) <=
              kMaxBufferedBytes / 2);

}  // namespace

Capacity::Capacity(const Options& options)
    : memory("calls", options.work_memory_bytes),
      plan_memory("plans", memory.limit_bytes() / 32 * 31, &memory),
      plan_request_memory("requests for plans", memory.limit_bytes() / 4,
                          &plan_memory),
      most_bytes_per_call(memory.limit_bytes() / 32 * 30),
      plan_cache_memory("cached plans", options.plan_cache_bytes),
      plan_searches(plan_cache_memory),
      plan_uploads(kUploads),
      other_uploads(kUploads),
      turns({"turns", options.workers, options.max_queued_calls}),
      searches({"searches", options.workers, options.max_queued_calls}),
      plans({"plans", options.plan_workers, options.max_queued_plans}) {}

void Capacity::Flush(WorkerPool::Owner owner) {
  for (WorkerPool* pool : {&turns, &searches, &plans}) pool->Flush(owner);
}

}  // namespace shardplan::server
