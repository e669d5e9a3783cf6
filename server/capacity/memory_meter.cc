#include "server/capacity/memory_meter.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"

namespace shardplan::server {
namespace {

// A thread that waits inside an allocation may hold a lock that the overdrawn
// one needs, so it does not wait for ever.
constexpr std::chrono::seconds kLongestWait(30);

// There is one, as there is one heap.
std::timed_mutex overdraft_mutex;

}  // namespace

MemoryMeter::MemoryMeter(Budget& budget, int64_t allowance_bytes)
    : overdraft_(overdraft_mutex, std::defer_lock),
      reservation_(budget),
      allowance_bytes_(allowance_bytes) {
  current_ = this;
}

absl::Status MemoryMeter::Expect(int64_t bytes) {
  expected_bytes_ = net_bytes_ + bytes;
  Settle();
  return status();
}

absl::Status MemoryMeter::status() const {
  if (state_ == State::kFits) return absl::OkStatus();
  if (state_ == State::kNoRoom) return reservation_.budget().Full();
  return absl::ResourceExhaustedError(absl::StrCat(
      "request: got work that needs more than ", allowance_bytes_,
      " bytes of memory, but that is all that --work_memory_bytes leaves for "
      "one call; use a smaller graph, or a mesh with fewer dims"));
}

void MemoryMeter::HandOver(Reservation& keeper) {
  reservation_.Resize(0);
  keeper.Resize(std::max<int64_t>(keeper.bytes() + net_bytes_, 0));
  net_bytes_ = settled_bytes_ = expected_bytes_ = 0;
}

void MemoryMeter::Settle() {
  settled_bytes_ = net_bytes_;
  const int64_t allocated = std::max<int64_t>(net_bytes_, 0);
  if (state_ == State::kFits) {
    state_ = Take(std::max(allocated, expected_bytes_));
  }
  if (state_ != State::kFits) reservation_.Resize(allocated);
}

MemoryMeter::State MemoryMeter::Take(int64_t bytes) {
  const bool allowed = bytes <= allowance_bytes_;
  if (allowed && reservation_.TryResize(bytes)) return State::kFits;
  // On the system clock, as ThreadSanitizer misreads a wait on the steady one.
  const bool locked = overdraft_.try_lock_until(
      std::chrono::system_clock::now() + kLongestWait);
  if (!allowed) return State::kTooLarge;
  if (!reservation_.TryResize(bytes)) return State::kNoRoom;
  if (locked) overdraft_.unlock();
  return State::kFits;
}

}  // namespace shardplan::server
