#include "server/capacity/budget.h"

#include "server/capacity/refusal.h"

namespace shardplan::server {

absl::Status Budget::Full() const {
  return Refusal(kMemoryFull, "the memory for ", name_,
                 " is taken (--work_memory_bytes)");
}

bool Budget::TryAdd(int64_t bytes) {
  int64_t used = used_bytes_;
  do {
    if (bytes > limit_bytes_ - used) return false;
  } while (!used_bytes_.compare_exchange_weak(used, used + bytes));
  if (parent_ == nullptr || parent_->TryAdd(bytes)) return true;
  used_bytes_ -= bytes;
  return false;
}

void Budget::Add(int64_t bytes) {
  used_bytes_ += bytes;
  if (parent_ != nullptr) parent_->Add(bytes);
}

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  Resize(0);
  budget_ = other.budget_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

bool Reservation::TryResize(int64_t bytes) {
  if (bytes <= bytes_) {
    Resize(bytes);
    return true;
  }
  if (!budget_->TryAdd(bytes - bytes_)) return false;
  bytes_ = bytes;
  return true;
}

void Reservation::Resize(int64_t bytes) {
  budget_->Add(bytes - bytes_);
  bytes_ = bytes;
}

}  // namespace shardplan::server
