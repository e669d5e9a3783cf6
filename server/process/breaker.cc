#include "server/process/breaker.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "absl/functional/function_ref.h"
#include "absl/strings/numbers.h"

namespace shardplan::server {
namespace {

// gRPC does not show its sockets, so this asks the kernel for the process's.
void ForEachConnection(
    absl::FunctionRef<void(int socket, ino_t id, int64_t sent_bytes)> visit) {
  std::error_code ignored;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    int number = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &number)) continue;
    // A copy, as gRPC may close its own at any time and reuse the number.
    const int socket = dup(number);
    if (socket < 0) continue;
    struct stat file = {};
    tcp_info tcp = {};
    socklen_t size = sizeof(tcp);
    if (fstat(socket, &file) == 0 &&
        getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &size) == 0) {
      visit(socket, file.st_ino, static_cast<int64_t>(tcp.tcpi_bytes_received));
    }
    close(socket);
  }
}

}  // namespace

void Breaker::Review(int64_t buffered_bytes) {
  if (buffered_bytes < kMaxBufferedBytes / 2) return sent_before_.reset();
  if (!sent_before_.has_value()) {
    sent_before_.emplace();
    return ForEachConnection([this](int /*socket*/, ino_t id, int64_t sent) {
      (*sent_before_)[id] = sent;
    });
  }
  if (buffered_bytes < kMaxBufferedBytes / 4 * 3) return;

  std::optional<ino_t> heaviest;
  int64_t most = kMiB;  // Closing one that has sent less would not help.
  ForEachConnection([&](int /*socket*/, ino_t id, int64_t sent) {
    const int64_t since = sent - (*sent_before_)[id];
    if (since <= most) return;
    most = since;
    heaviest = id;
  });
  if (!heaviest.has_value()) return;
  ForEachConnection([&](int socket, ino_t id, int64_t /*sent*/) {
    if (id == heaviest) shutdown(socket, SHUT_RDWR);
  });
}

}  // namespace shardplan::server
