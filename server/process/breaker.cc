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
#include "server/capacity/refusal.h"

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

int64_t Breaker::Review(int64_t buffered_bytes, bool may_close) {
  const int64_t quarters = 4 * buffered_bytes / kMaxBufferedBytes;
  if (quarters < 1) {
    sent_before_.reset();
  } else if (!sent_before_.has_value()) {
    sent_before_.emplace();
    ForEachConnection([this](int /*socket*/, ino_t id, int64_t sent) {
      (*sent_before_)[id] = sent;
    });
  }
  if (quarters < 2) return 0;

  ino_t heaviest = 0;
  int64_t most = 0;
  ForEachConnection([&](int /*socket*/, ino_t id, int64_t sent) {
    const auto before = sent_before_->find(id);
    if (before != sent_before_->end()) sent -= before->second;
    if (sent <= most) return;
    most = sent;
    heaviest = id;
  });
  // Closing one that has sent little would not help.
  if (quarters >= 3 && may_close && most > kMiB) {
    ForEachConnection([heaviest](int socket, ino_t id, int64_t /*sent*/) {
      if (id == heaviest) shutdown(socket, SHUT_RDWR);
    });
    metrics_.CountRefusal(Refusal(kUploadsFull, "a connection sent too much"));
  }
  return most;
}

}  // namespace shardplan::server
