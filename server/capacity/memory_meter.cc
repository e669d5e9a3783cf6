#include "server/capacity/memory_meter.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "absl/strings/str_cat.h"

namespace shardplan::server {
namespace {

// A thread that waits inside an allocation may hold a lock that the overdrawn
// one needs, so it does not wait for ever.
constexpr std::chrono::seconds kLongestWait(30);

// One of each, like the heap.
std::timed_mutex overdraft_mutex;
std::atomic<int64_t> all_unspent_bytes = 0;

}  // namespace

MemoryMeter::MemoryMeter(Budget& budget, int64_t allowance_bytes)
    : overdraft_(overdraft_mutex, std::defer_lock),
      ticket_(budget),
      allowance_bytes_(allowance_bytes) {
  current_ = this;
}

MemoryMeter::~MemoryMeter() {
  current_ = nullptr;
  SetUnspent(0);
}

int64_t MemoryMeter::UnspentBytes() { return all_unspent_bytes; }

absl::Status MemoryMeter::Expect(int64_t bytes) {
  expected_bytes_ = net_bytes_ + bytes;
  Settle();
  return status();
}

absl::Status MemoryMeter::status() const {
  if (state_ == State::kFits) return absl::OkStatus();
  if (state_ == State::kNoRoom) return ticket_.budget().Full();
  return absl::ResourceExhaustedError(absl::StrCat(
      "request: got work that needs more than ", allowance_bytes_,
      " bytes of memory, but that is all that --work_memory_bytes leaves for "
      "one call; use a smaller graph, or a mesh with fewer dims"));
}

void MemoryMeter::HandOver(Ticket& keeper) {
  ticket_.Resize(0);
  keeper.Resize(std::max<int64_t>(keeper.bytes() + net_bytes_, 0));
  net_bytes_ = settled_bytes_ = expected_bytes_ = 0;
}

void MemoryMeter::Settle() {
  settled_bytes_ = net_bytes_;
  const int64_t allocated = std::max<int64_t>(net_bytes_, 0);
  if (state_ == State::kFits) {
    state_ = Take(std::max(allocated, expected_bytes_));
  }
  if (state_ != State::kFits) ticket_.Resize(allocated);
  SetUnspent(ticket_.bytes() - allocated);
}

MemoryMeter::State MemoryMeter::Take(int64_t bytes) {
  const bool allowed = bytes <= allowance_bytes_;
  if (allowed && ticket_.TryResize(bytes)) return State::kFits;
  // On the system clock, as ThreadSanitizer misreads a wait on the steady one.
  const bool locked = overdraft_.try_lock_until(
      std::chrono::system_clock::now() + kLongestWait);
  if (!allowed) return State::kTooLarge;
  if (!ticket_.TryResize(bytes)) return State::kNoRoom;
  if (locked) overdraft_.unlock();
  return State::kFits;
}

void MemoryMeter::SetUnspent(int64_t bytes) {
  all_unspent_bytes += bytes - unspent_bytes_;
  unspent_bytes_ = bytes;
}

}  // namespace shardplan::server
