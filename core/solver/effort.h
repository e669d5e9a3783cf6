#ifndef SHARDPLAN_CORE_SOLVER_EFFORT_H_
#define SHARDPLAN_CORE_SOLVER_EFFORT_H_

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/status/status.h"

namespace shardplan::solver {

// Counts work, in units of about one addition, and asks now and then whether to
// give up. Limits on the count, unlike limits on time, end a search alike on
// every machine.
class Effort {
 public:
  // `stop` gives the error to end with, or OK to go on. It may be empty.
  explicit Effort(std::function<absl::Status()> stop)
      : stop_(std::move(stop)) {}

  void Add(int64_t work) {
    spent_ += work;
    if (spent_ < next_poll_) return;
    next_poll_ = spent_ + kWorkPerPoll;
    if (stop_ && status_.ok()) status_ = stop_();
  }

  int64_t spent() const { return spent_; }
  // Once it is, results mean nothing, and loops should just end.
  bool stopped() const { return !status_.ok(); }
  const absl::Status& status() const { return status_; }

 private:
  static constexpr int64_t kWorkPerPoll = 1 << 20;

  std::function<absl::Status()> stop_;
  absl::Status status_;
  int64_t spent_ = 0;
  int64_t next_poll_ = 0;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_EFFORT_H_
