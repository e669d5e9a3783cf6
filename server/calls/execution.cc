#include "server/calls/execution.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

#include "core/base/status_macros.h"
#include "server/capacity/memory_meter.h"

namespace shardplan::server {
namespace {

// Its queued tasks keep it alive.
class Execution : public std::enable_shared_from_this<Execution> {
 public:
  Execution(const BoundHandler& handler, Request request, Requester requester)
      : handler_(handler),
        requester_(std::move(requester)),
        request_(std::move(request)) {}

  void Queue(WorkerPool& pool) {
    const absl::Status queued =
        pool.TryPost(requester_.id, [self = shared_from_this(), &pool] {
          self->RunHandler(/*may_search=*/&pool != &self->capacity_.turns);
        });
    if (!queued.ok()) Finish(queued);
  }

 private:
  absl::Status CheckWanted() const {
    // Another part has failed, and its error is the one that counts.
    return failed_ ? absl::AbortedError("") : requester_.check_wanted();
  }

  int64_t Allowance() {
    const std::lock_guard lock(mutex_);
    return capacity_.most_bytes_per_call - request_.memory.bytes() -
           held_.bytes();
  }

  // Returns the outcome of `compute`, or nothing if it has to go on in the
  // search pool.
  std::optional<absl::Status> Attempt(bool may_search, Computation compute) {
    RETURN_IF_ERROR(CheckWanted());
    MemoryMeter meter(handler_.memory, Allowance());
    const Stop stop(
        [&] {
          RETURN_IF_ERROR(meter.status());
          return CheckWanted();
        },
        [&meter](int64_t bytes) { return meter.Expect(bytes); });
    std::optional<absl::Status> status =
        may_search ? compute(stop) : RunIfShort(compute);
    // Also in place of its own error, which would blame some field.
    RETURN_IF_ERROR(meter.status());
    const std::lock_guard lock(mutex_);
    meter.HandOver(held_);
    return status;
  }

  void RunHandler(bool may_search) {
    const std::optional<absl::Status> status =
        Attempt(may_search, [this](const Stop& stop) {
          ReplyWriter writer(stretches_[0], reply_bytes_,
                             handler_.max_reply_bytes);
          ASSIGN_OR_RETURN(
              parts_, handler_.function(handler_.environment, request_.bytes,
                                        stop, writer));
          return absl::OkStatus();
        });
    if (!status.has_value()) return Queue(capacity_.searches);
    if (!status->ok() || parts_.count == 0) return Finish(*status);
    stretches_.resize(1 + parts_.count);
    const int runners =
        std::min(parts_.count, capacity_.turns.options().threads);
    runners_ = runners;
    for (int i = 0; i < runners; ++i) QueueRunner();
  }

  // After one part, a runner queues again behind every other call's.
  void QueueRunner() {
    capacity_.turns.Post(requester_.id, [self = shared_from_this()] {
      const int part = self->next_part_++;
      if (part >= self->parts_.count) return self->EndRunner();
      self->RunPart(part, /*may_search=*/false);
    });
  }

  void RunPart(int part, bool may_search) {
    std::optional<absl::Status> status =
        Attempt(may_search, [&](const Stop& stop) {
          ReplyWriter writer(stretches_[1 + part], reply_bytes_,
                             handler_.max_reply_bytes);
          return parts_.write(part, stop, writer);
        });
    if (!status.has_value()) {
      status = capacity_.searches.TryPost(
          requester_.id, [self = shared_from_this(), part] {
            self->RunPart(part, /*may_search=*/true);
          });
      if (status->ok()) return;
    }
    if (!status->ok() && !failed_.exchange(true)) failure_ = *std::move(status);
    failed_ || next_part_ >= parts_.count ? EndRunner() : QueueRunner();
  }

  void EndRunner() {
    if (--runners_ == 0) Finish(failure_);
  }

  // Frees all else first: the caller may send its next request at once.
  void Finish(const absl::Status& status) {
    parts_ = {};
    std::string().swap(request_.bytes);
    request_.memory.Resize(0);
    auto reply = std::make_shared<Reply>(Reply{.memory = std::move(held_)});
    int64_t bytes = 0;
    for (ReplyChunks& stretch : stretches_) {
      for (std::string& chunk : stretch) {
        bytes += static_cast<int64_t>(chunk.capacity());
        reply->chunks.push_back(std::move(chunk));
      }
    }
    reply->memory.Resize(bytes);
    if (status.ok()) return requester_.finish(std::move(reply));
    reply.reset();
    requester_.finish(status);
  }

  const BoundHandler handler_;
  Capacity& capacity_ = handler_.capacity;
  const Requester requester_;
  Request request_;

  Parts parts_;
  std::vector<ReplyChunks> stretches_{1};  // The handler's, then each part's.
  std::atomic<int64_t> reply_bytes_ = 0;
  std::mutex mutex_;
  Reservation held_{handler_.memory};  // What attempts have left allocated.

  std::atomic<int> next_part_ = 0;
  std::atomic<int> runners_ = 0;
  std::atomic<bool> failed_ = false;
  absl::Status failure_;  // Set by the runner that set `failed_`.
};

}  // namespace

void Execute(const BoundHandler& handler, Request request,
             Requester requester) {
  std::make_shared<Execution>(handler, std::move(request), std::move(requester))
      ->Queue(handler.first_pool);
}

}  // namespace shardplan::server
