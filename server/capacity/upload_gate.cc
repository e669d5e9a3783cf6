#include "server/capacity/upload_gate.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "server/capacity/refusal.h"

namespace shardplan::server {

absl::Status UploadGate::Enter(Lane lane, std::shared_ptr<Upload> upload) {
  std::unique_lock lock(mutex_);
  if (std::ssize(waiting_[lane]) >= options_.max_waiting_per_lane) {
    return Refusal(kUploadsFull, options_.max_waiting_per_lane,
                   " requests are waiting to be read");
  }
  waiting_[lane].push_back(std::move(upload));
  Admit(std::move(lock));
  return absl::OkStatus();
}

void UploadGate::Leave(const Upload* upload) {
  std::unique_lock lock(mutex_);
  const auto is_it = [upload](const auto& one) { return one.get() == upload; };
  if (readers_.remove_if([&](const Reader& r) { return is_it(r.upload); }) ==
      0) {
    for (auto& lane : waiting_) lane.remove_if(is_it);
  }
  Admit(std::move(lock));
}

void UploadGate::Review(Clock::time_point now, int64_t buffered_bytes) {
  std::unique_lock lock(mutex_);
  now_ = now;
  buffered_bytes_ = buffered_bytes;
  floor_bytes_ = readers_.empty() ? buffered_bytes
                                  : std::min(floor_bytes_, buffered_bytes);
  const int64_t limit = options_.max_buffered_bytes;
  if (buffered_bytes - floor_bytes_ <= limit) return Admit(std::move(lock));

  // Nothing tells whose the bytes are. So the younger half goes, until one is
  // left that has seen more arrive than any legal request has.
  absl::Status why =
      Refusal(kUploadsFull, "the memory for requests being read is taken");
  size_t kept = (readers_.size() + 1) / 2;
  if (readers_.size() == 1 &&
      buffered_bytes - readers_.front().buffered_bytes_then > limit / 2) {
    why = absl::ResourceExhaustedError(
        absl::StrCat("request: got more than ", limit / 2,
                     " bytes, but that is past every limit on its size"));
    kept = 0;
  }
  Uploads shed;
  for (; readers_.size() > kept; readers_.pop_back()) {
    shed.push_back(std::move(readers_.back().upload));
  }
  lock.unlock();
  for (const auto& upload : shed) upload->Shed(why);
}

bool UploadGate::HasTurn(Lane lane) const {
  const int64_t grown_bytes = buffered_bytes_ - floor_bytes_;
  if (grown_bytes > options_.max_buffered_bytes) return false;
  // Where much is buffered, uploads are slow because they are long.
  const bool roomy = grown_bytes < options_.max_buffered_bytes / 4;
  return std::count_if(readers_.begin(), readers_.end(), [&](const Reader& r) {
           return r.lane == lane &&
                  (!roomy || now_ - r.began < options_.patience);
         }) < options_.turns_per_lane;
}

void UploadGate::Admit(std::unique_lock<std::mutex> lock) {
  Uploads admitted;
  for (const Lane lane : {kPlans, kOthers}) {
    for (auto& queue = waiting_[lane]; !queue.empty() && HasTurn(lane);
         queue.pop_front()) {
      readers_.push_back({queue.front(), lane, now_, buffered_bytes_});
      admitted.push_back(queue.front());
    }
  }
  lock.unlock();
  for (const auto& upload : admitted) upload->BeginReading();
}

}  // namespace shardplan::server
