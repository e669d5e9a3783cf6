// Bytes that calls share, and the reservations that hold them.
#ifndef SHARDPLAN_SERVER_CAPACITY_BUDGET_H_
#define SHARDPLAN_SERVER_CAPACITY_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace shardplan::server {

// Thread-safe. Must outlive its reservations.
class Budget {
 public:
  // `name` completes "the memory for". With a `parent`, this is a share of it:
  // its bytes count against both limits.
  Budget(std::string name, int64_t limit_bytes, Budget* parent = nullptr)
      : name_(std::move(name)), limit_bytes_(limit_bytes), parent_(parent) {}

  int64_t limit_bytes() const { return limit_bytes_; }
  int64_t used_bytes() const { return used_bytes_; }

  // The refusal for a call that found no room here.
  absl::Status Full() const;

 private:
  friend class Reservation;

  bool TryAdd(int64_t bytes);
  void Add(int64_t bytes);

  const std::string name_;
  const int64_t limit_bytes_;
  Budget* const parent_;
  std::atomic<int64_t> used_bytes_ = 0;
};

// Holds bytes of a budget, at first none, until it is destroyed. Resizing
// allocates nothing.
class Reservation {
 public:
  explicit Reservation(Budget& budget) : budget_(&budget) {}
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&& other) noexcept;
  ~Reservation() { Resize(0); }

  const Budget& budget() const { return *budget_; }
  int64_t bytes() const { return bytes_; }

  // Changes nothing if the budget has no room. Shrinking never fails.
  [[nodiscard]] bool TryResize(int64_t bytes);
  // For memory that is taken whether or not there is room.
  void Resize(int64_t bytes);

 private:
  Budget* budget_;
  int64_t bytes_ = 0;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_BUDGET_H_
