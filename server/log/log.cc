#include "server/log/log.h"

#include <poll.h>
#include <unistd.h>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace shardplan::server {
namespace {

// Escaped, a byte takes up to five. So a line stays under 4 KiB, which a pipe
// with any room takes whole and at once.
constexpr size_t kMaxTextBytes = 512;

// C's escapes leave printable ASCII, whether or not `text` is UTF-8.
std::string JsonString(absl::string_view text) {
  return absl::StrCat(
      "\"",
      absl::StrReplaceAll(absl::CHexEscape(text.substr(0, kMaxTextBytes)),
                          {{"\\'", "'"}, {"\\\"", "\\\""}, {"\\", "\\\\"}}),
      text.size() > kMaxTextBytes ? "...\"" : "\"");
}

bool WriteIfReady(int descriptor, const std::string& line) {
  pollfd ready = {.fd = descriptor, .events = POLLOUT};
  return poll(&ready, 1, /*timeout=*/0) == 1 &&
         write(descriptor, line.data(), line.size()) == std::ssize(line);
}

}  // namespace

Log::Field::Field(absl::string_view name, absl::string_view text)
    : json_(absl::StrCat("\"", name, "\":", JsonString(text))) {}

Log::Field::Field(absl::string_view name, int64_t number)
    : json_(absl::StrCat("\"", name, "\":", number)) {}

Log::Field::Field(absl::string_view name, double number)
    : json_(absl::StrCat("\"", name, "\":", number)) {}

void Log::Lifecycle(absl::string_view event,
                    std::initializer_list<Field> fields) {
  Write("info", event, fields);
}

void Log::Call(absl::string_view method, absl::string_view peer,
               int64_t request_bytes, const absl::Status& status,
               double seconds) {
  const bool internal = IsInternal(status.code());
  if (!WantsCall(status.code(), seconds) ||
      !Admit(internal ? internal_calls_ : slow_calls_)) {
    return;
  }
  Write(internal ? "error" : "warning",
        internal ? "internal_call" : "slow_call",
        {{"method", method},
         {"code", absl::StatusCodeToString(status.code())},
         {"seconds", seconds},
         {"request_bytes", request_bytes},
         {"peer", peer},
         {"message", status.message()}});
}

void Log::Grpc(absl::string_view level, absl::string_view message) {
  if (Admit(grpc_messages_)) Write(level, "grpc", {{"message", message}});
}

bool Log::Admit(Window& window) {
  const std::lock_guard lock(mutex_);
  const auto now = std::chrono::steady_clock::now();
  if (now - window.start >= std::chrono::seconds(1)) window = {.start = now};
  if (++window.lines <= kMaxLinesPerSecond) return true;
  ++dropped_;
  return false;
}

void Log::Write(absl::string_view level, absl::string_view event,
                std::initializer_list<Field> fields) {
  std::string line =
      absl::StrCat(R"({"time":")",
                   absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(),
                                    absl::UTCTimeZone()),
                   R"(","level":")", level, R"(","event":")", event, "\"");
  for (const Field& field : fields) absl::StrAppend(&line, ",", field.json());

  const std::lock_guard lock(mutex_);
  if (dropped_ > 0) absl::StrAppend(&line, R"(,"dropped":)", dropped_);
  line += "}\n";
  dropped_ = WriteIfReady(descriptor_, line) ? 0 : dropped_ + 1;
}

}  // namespace shardplan::server
