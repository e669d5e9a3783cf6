// Ways for a long search to end early.
#ifndef SHARDPLAN_CORE_BASE_STOP_H_
#define SHARDPLAN_CORE_BASE_STOP_H_

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/base/limits.h"

namespace shardplan {

// Tells a search that nobody waits for it any more, or that it has run out of
// memory. By default, never.
class Stop {
 public:
  Stop() = default;
  // `check` gives the error that the search should end with, or OK to go on.
  // `expect` does the same for one that is about to allocate many bytes.
  explicit Stop(std::function<absl::Status()> check,
                std::function<absl::Status(int64_t bytes)> expect = nullptr)
      : check_(std::move(check)), expect_(std::move(expect)) {}

  absl::Status Check() const { return check_ ? check_() : absl::OkStatus(); }

  // Comes before a step that allocates about `bytes` without polling.
  absl::Status Expect(int64_t bytes) const {
    return expect_ ? expect_(bytes) : absl::OkStatus();
  }

 private:
  std::function<absl::Status()> check_;
  std::function<absl::Status(int64_t)> expect_;
};

// Bounds a search by counting its work, so that one request ends alike on every
// machine, and polls a Stop as it goes. A unit is some tens of nanoseconds.
class WorkMeter {
 public:
  static constexpr int64_t kUnitsPerPoll = 1 << 14;

  // Errors are about `field`. It and `stop` must outlive the meter.
  WorkMeter(absl::string_view field, const Limit& limit, const Stop& stop)
      : field_(field), limit_(limit), stop_(stop) {}
  WorkMeter(absl::string_view, const Limit&, Stop&&) = delete;

  // Counts work, for the next Check to judge.
  void Add(int64_t units) { spent_ += units; }

  // RESOURCE_EXHAUSTED past the limit, or the Stop's error.
  absl::Status Check() {
    return spent_ < next_poll_ && spent_ <= limit_.value ? absl::OkStatus()
                                                         : Poll();
  }

 private:
  absl::Status Poll();

  absl::string_view field_;
  Limit limit_;
  const Stop& stop_;
  int64_t spent_ = 0;
  int64_t next_poll_ = kUnitsPerPoll;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_STOP_H_
