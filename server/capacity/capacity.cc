#include "server/capacity/capacity.h"

#include <chrono>

namespace shardplan::server {
namespace {

constexpr int kUploadTurns = 3;
constexpr UploadGate::Options kUploads = {
    .turns_per_lane = kUploadTurns,
    .max_waiting_per_lane = 4096,
    .patience = std::chrono::milliseconds(100),
    .longest_turn = std::chrono::seconds(10),
    .max_buffered_bytes =
        kUploadTurns * (kMaxPlanBytes.value + kMaxBatchBytes.value) +
        16 * kMiB};

}  // namespace

Capacity::Capacity(const Options& options)
    : memory("calls", options.work_memory_bytes),
      plan_memory("plans", memory.limit_bytes() / 32 * 31, &memory),
      plan_request_memory("requests for plans", memory.limit_bytes() / 4,
                          &plan_memory),
      most_bytes_per_call(memory.limit_bytes() / 32 * 30),
      plan_cache_memory("cached plans", options.plan_cache_bytes),
      plan_searches(plan_cache_memory),
      uploads(kUploads),
      turns({"turns", options.workers, options.max_queued_calls}),
      searches({"searches", options.workers, options.max_queued_calls}),
      plans({"plans", options.plan_workers, options.max_queued_plans}) {}

void Capacity::Flush(WorkerPool::Owner owner) {
  for (WorkerPool* pool : {&turns, &searches, &plans}) pool->Flush(owner);
}

}  // namespace shardplan::server
