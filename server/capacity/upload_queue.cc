#include "server/capacity/upload_queue.h"

#include <iterator>
#include <utility>

#include "server/capacity/refusal.h"

namespace shardplan::server {

absl::Status UploadQueue::Enter(Id id, std::function<void()> begin_reading) {
  std::unique_lock lock(mutex_);
  if (std::ssize(waiting_) >= options_.max_waiting) {
    return Refusal(kUploadsFull, options_.max_waiting,
                   " requests are waiting to be read");
  }
  waiting_.push_back({id, std::move(begin_reading)});
  Admit(std::move(lock));
  return absl::OkStatus();
}

bool UploadQueue::Leave(Id id) {
  std::unique_lock lock(mutex_);
  if (reading_.remove(id) == 0) {
    return waiting_.remove_if([id](const Upload& u) { return u.id == id; }) > 0;
  }
  Admit(std::move(lock));
  return false;
}

void UploadQueue::PassStalled(Clock::time_point now) {
  std::unique_lock lock(mutex_);
  if (waiting_.empty() || now - last_admitted_ < options_.patience) return;
  reading_.pop_front();
  Admit(std::move(lock));
}

void UploadQueue::Admit(std::unique_lock<std::mutex> lock) {
  if (waiting_.empty() || std::ssize(reading_) == options_.slots) return;
  const Upload next = std::move(waiting_.front());
  waiting_.pop_front();
  reading_.push_back(next.id);
  last_admitted_ = Clock::now();
  lock.unlock();
  next.begin_reading();
}

}  // namespace shardplan::server
