// Paces the reading of requests that may be long.
//
// gRPC buffers a message whole before it tells its size, and when its buffers
// are full it resets calls at random, with a status that nobody retries. So
// requests are read a few at a time, and flow control keeps the others at their
// senders. If the buffers grow too far even so, uploads are shed.
#ifndef SHARDPLAN_SERVER_CAPACITY_UPLOAD_GATE_H_
#define SHARDPLAN_SERVER_CAPACITY_UPLOAD_GATE_H_

#include <array>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "absl/status/status.h"

namespace shardplan::server {

// Thread-safe.
class UploadGate {
 public:
  using Clock = std::chrono::steady_clock;

  // Its methods are called under no lock, and may be after it has left.
  class Upload {
   public:
    virtual ~Upload() = default;
    virtual void BeginReading() = 0;
    virtual void Shed(const absl::Status& why) = 0;
  };

  // Each has its own queue and turns, so that plans hold up no other call.
  enum Lane { kPlans, kOthers };

  struct Options {
    int turns_per_lane;
    int max_waiting_per_lane;
    // An upload that takes longer loses its turn but goes on, so that a slow
    // sender holds up nobody.
    Clock::duration patience;
    // Where memory is too short for that, it is shed after this long, if others
    // wait. Its sender may have vanished.
    Clock::duration longest_turn;
    // Must hold the longest legal requests of all turns together.
    int64_t max_buffered_bytes;
  };

  explicit UploadGate(const Options& options) : options_(options) {}

  // Refuses the upload, or lets it begin now or later.
  absl::Status Enter(Lane lane, std::shared_ptr<Upload> upload);
  // Does nothing if the upload is not here.
  void Leave(const Upload* upload);

  // To be called often. Only the growth of `buffered_bytes` matters, so it may
  // include memory that has nothing to do with uploads. `giant_is_possible`
  // says that one connection has lately sent more than any legal request.
  void Review(Clock::time_point now, int64_t buffered_bytes,
              bool giant_is_possible);

 private:
  struct Reader {
    std::shared_ptr<Upload> upload;
    Lane lane;
    Clock::time_point began;
    int64_t buffered_bytes_then;
  };

  int64_t GrownBytes() const { return buffered_bytes_ - floor_bytes_; }
  bool IsRoomy() const {
    return GrownBytes() < options_.max_buffered_bytes / 4;
  }
  bool HasTurn(Lane lane) const;
  bool HoldsUpOthers(const Reader& reader) const;
  bool HasLoneGiant() const;
  // Unlocks, and begins the uploads whose turn has come.
  void Admit(std::unique_lock<std::mutex> lock);

  const Options options_;
  std::mutex mutex_;
  std::array<std::list<std::shared_ptr<Upload>>, 2> waiting_;  // By lane.
  std::list<Reader> readers_;                                  // Oldest first.
  Clock::time_point now_;  // This and the next, as of the last review.
  int64_t buffered_bytes_ = 0;
  Clock::time_point last_shed_;
  int64_t floor_bytes_ = 0;  // The least since nothing was being read.
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_UPLOAD_GATE_H_
