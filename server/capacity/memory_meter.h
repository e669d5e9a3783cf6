// What a request parses into and what its search needs cannot be told from its
// size. So a worker's memory is not estimated but metered, as it is allocated.
#ifndef SHARDPLAN_SERVER_CAPACITY_MEMORY_METER_H_
#define SHARDPLAN_SERVER_CAPACITY_MEMORY_METER_H_

#include <cstdint>
#include <cstdlib>
#include <mutex>

#include "absl/status/status.h"
#include "server/capacity/budget.h"

namespace shardplan::server {

// Charges a budget for what its thread allocates while it exists.
//
// An allocation cannot be refused, so work that finds no room overdraws until
// it next polls `status`. Only one thread may do so at a time. Others that find
// no room wait for it to give up, which usually makes room for them.
class MemoryMeter {
 public:
  // Work that needs more than `allowance_bytes` is too large for this server,
  // however idle.
  MemoryMeter(Budget& budget, int64_t allowance_bytes);
  MemoryMeter(const MemoryMeter&) = delete;
  MemoryMeter& operator=(const MemoryMeter&) = delete;
  ~MemoryMeter() { current_ = nullptr; }

  // This thread's, if it has one. The allocator reports to it.
  static MemoryMeter* Current() { return current_; }

  // Negative for memory that is freed.
  void Count(int64_t bytes) {
    net_bytes_ += bytes;
    if (std::abs(net_bytes_ - settled_bytes_) > kGranularityBytes) Settle();
  }

  // Takes room for `bytes` more ahead of time, so that they are no overdraft.
  absl::Status Expect(int64_t bytes);

  // A refusal once there was no room; RESOURCE_EXHAUSTED past the allowance.
  absl::Status status() const;

  // Moves the charge for what is still allocated to `keeper`.
  void HandOver(Reservation& keeper);

 private:
  enum class State { kFits, kNoRoom, kTooLarge };

  // The budget is consulted once in this many bytes.
  static constexpr int64_t kGranularityBytes = 256 << 10;

  void Settle();
  State Take(int64_t bytes);

  static inline thread_local MemoryMeter* current_ = nullptr;

  // Declared first, so that the next in line finds the reservation's bytes
  // free.
  std::unique_lock<std::timed_mutex> overdraft_;
  Reservation reservation_;
  const int64_t allowance_bytes_;
  State state_ = State::kFits;
  int64_t net_bytes_ = 0;
  int64_t settled_bytes_ = 0;
  int64_t expected_bytes_ = 0;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_MEMORY_METER_H_
