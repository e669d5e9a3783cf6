#include "server/capacity/upload_gate.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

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

void UploadGate::Review(Clock::time_point now, int64_t buffered_bytes,
                        bool giant_is_possible) {
  std::unique_lock lock(mutex_);
  now_ = now;
  buffered_bytes_ = buffered_bytes;
  floor_bytes_ = readers_.empty() ? buffered_bytes
                                  : std::min(floor_bytes_, buffered_bytes);
  std::list<Reader> shed;
  bool is_giant = false;
  if (const auto stuck =
          std::find_if(readers_.begin(), readers_.end(),
                       [this](const Reader& r) { return HoldsUpOthers(r); });
      stuck != readers_.end()) {
    shed.splice(shed.end(), readers_, stuck);
  } else if (GrownBytes() > options_.max_buffered_bytes) {
    // Nothing tells whose the bytes are. So the younger half goes, until one is
    // left.
    is_giant = giant_is_possible && HasLoneGiant();
    const size_t kept = is_giant ? 0 : (readers_.size() + 1) / 2;
    shed.splice(shed.end(), readers_, std::next(readers_.begin(), kept),
                readers_.end());
  }
  if (!shed.empty()) last_shed_ = now;
  Admit(std::move(lock));
  for (const Reader& reader : shed) {
    reader.upload->Shed(
        is_giant ? absl::ResourceExhaustedError(
                       "request: got more bytes than any limit on its size "
                       "allows, and stopped reading")
                 : Refusal(kUploadsFull,
                           "the memory for requests being read is taken"));
  }
}

bool UploadGate::HasTurn(Lane lane) const {
  if (GrownBytes() > options_.max_buffered_bytes) return false;
  // Where much is buffered, uploads are slow because they are long.
  return std::count_if(readers_.begin(), readers_.end(), [&](const Reader& r) {
           return r.lane == lane &&
                  (!IsRoomy() || now_ - r.began < options_.patience);
         }) < options_.turns_per_lane;
}

bool UploadGate::HoldsUpOthers(const Reader& reader) const {
  return !IsRoomy() && !waiting_[reader.lane].empty() &&
         now_ - reader.began >= options_.longest_turn;
}

// Its error is not retried, so it must not be blamed for what came before it,
// or for what a shed upload has yet to free.
bool UploadGate::HasLoneGiant() const {
  return readers_.size() == 1 && now_ - last_shed_ >= options_.patience &&
         buffered_bytes_ - readers_.front().buffered_bytes_then >
             options_.max_buffered_bytes / 2;
}

void UploadGate::Admit(std::unique_lock<std::mutex> lock) {
  std::vector<std::shared_ptr<Upload>> admitted;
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
