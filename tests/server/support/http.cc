#include "tests/server/support/http.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace shardplan {

HttpReply HttpGet(absl::string_view address, absl::string_view path) {
  int port = 0;
  if (!absl::SimpleAtoi(absl::StripPrefix(address, "127.0.0.1:"), &port)) {
    return {};
  }
  const sockaddr_in peer = {.sin_family = AF_INET,
                            .sin_port = htons(port),
                            .sin_addr = {htonl(INADDR_LOOPBACK)}};
  const std::string request = absl::StrCat("GET ", path, " HTTP/1.0\r\n\r\n");
  std::string reply;
  const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(fd, reinterpret_cast<const sockaddr*>(&peer), sizeof peer) == 0 &&
      send(fd, request.data(), request.size(), MSG_NOSIGNAL) > 0) {
    char buffer[1 << 16];
    ssize_t bytes = 0;
    while ((bytes = read(fd, buffer, sizeof buffer)) > 0) {
      reply.append(buffer, bytes);
    }
  }
  close(fd);
  std::pair<std::string, std::string> halves =
      absl::StrSplit(reply, absl::MaxSplits("\r\n\r\n", 1));
  return {std::move(halves.first), std::move(halves.second)};
}

}  // namespace shardplan
