// The server's log: one JSON object to a line.
#ifndef SHARDPLAN_SERVER_LOG_LOG_H_
#define SHARDPLAN_SERVER_LOG_LOG_H_

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardplan::server {

// Thread-safe. A line that is past its event's rate, or that the reader is not
// ready for, is dropped; the next line written says how many were.
class Log {
 public:
  class Field {
   public:
    // `text` may be any bytes. It is cut short, and escaped as in C.
    Field(absl::string_view name, absl::string_view text);
    Field(absl::string_view name, int64_t number);
    Field(absl::string_view name, double number);

    const std::string& json() const { return json_; }

   private:
    std::string json_;
  };

  // Of internal calls, of slow calls, and of gRPC's errors, each.
  static constexpr int kMaxLinesPerSecond = 10;

  Log(int descriptor, double slow_call_seconds)
      : descriptor_(descriptor), slow_call_seconds_(slow_call_seconds) {}

  // For what happens once in a server's life, and so needs no rate limit.
  void Lifecycle(absl::string_view event, std::initializer_list<Field> fields);

  // Whether Call would log this. Spares the others the cost of its arguments.
  bool WantsCall(absl::StatusCode code, double seconds) const {
    return IsInternal(code) || seconds >= slow_call_seconds_;
  }
  void Call(absl::string_view method, absl::string_view peer,
            int64_t request_bytes, const absl::Status& status, double seconds);

  // What the gRPC library reports, such as a failed TLS handshake.
  void Grpc(absl::string_view level, absl::string_view message);

 private:
  // The lines of one event since `start`, which is at most a second ago.
  struct Window {
    std::chrono::steady_clock::time_point start;
    int lines = 0;
  };

  static bool IsInternal(absl::StatusCode code) {
    return code == absl::StatusCode::kInternal ||
           code == absl::StatusCode::kUnknown ||
           code == absl::StatusCode::kDataLoss;
  }

  bool Admit(Window& window);
  void Write(absl::string_view level, absl::string_view event,
             std::initializer_list<Field> fields);

  const int descriptor_;
  const double slow_call_seconds_;

  std::mutex mutex_;
  // Apart, so that a flood of one event cannot hide another.
  Window internal_calls_, slow_calls_, grpc_messages_;
  int64_t dropped_ = 0;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_LOG_LOG_H_
