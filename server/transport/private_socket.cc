#include "server/transport/private_socket.h"

#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace shardplan::server {
namespace {

constexpr char kFolderName[] = "/shardplan-XXXXXX";
constexpr char kSocketName[] = "/socket";

// A socket's path is short, and gRPC reads it as part of a URI, where other
// characters have meanings of their own.
bool SuitsSocket(absl::string_view path) {
  return path.size() < sizeof(sockaddr_un::sun_path) &&
         absl::StartsWith(path, "/") && !absl::StartsWith(path, "//") &&
         absl::c_all_of(path, [](char c) {
           return absl::ascii_isalnum(c) || absl::StrContains("/.-_", c);
         });
}

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateSocket>> PrivateSocket::Create() {
  const char* const parents[] = {std::getenv("TMPDIR"), "/tmp"};
  for (const char* parent : parents) {
    if (parent == nullptr || *parent == '\0') continue;
    std::string folder = absl::StrCat(parent, kFolderName);
    // mkdtemp gives the folder mode 0700.
    if (SuitsSocket(folder + kSocketName) &&
        mkdtemp(folder.data()) != nullptr) {
      return std::unique_ptr<PrivateSocket>(new PrivateSocket(folder));
    }
  }
  return absl::ErrnoToStatus(
      errno,
      "set TMPDIR to a writable folder with a short and plain path, because "
      "no folder for the socket can be made in /tmp");
}

PrivateSocket::~PrivateSocket() {
  unlink(address().socket_path.c_str());
  rmdir(folder_.c_str());
}

Address PrivateSocket::address() const {
  return {.socket_path = folder_ + kSocketName};
}

}  // namespace shardplan::server
