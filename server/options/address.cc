#include "server/options/address.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace shardplan::server {
namespace {

// Both listeners would give other characters a meaning of their own.
bool IsHost(absl::string_view host) {
  const bool bracketed =
      absl::StartsWith(host, "[") && absl::ConsumeSuffix(&host, "]");
  if (bracketed) host.remove_prefix(1);
  return !host.empty() && std::all_of(host.begin(), host.end(), [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_", c) ||
           (bracketed && c == ':');
  });
}

}  // namespace

bool AbslParseFlag(absl::string_view text, Address* address,
                   std::string* error) {
  constexpr int kMaxPort = 65535;
  const size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || !IsHost(text.substr(0, colon)) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address->port) ||
      address->port < 0 || address->port > kMaxPort) {
    *error = "expected HOST:PORT, such as 127.0.0.1:50051 or [::]:50051";
    return false;
  }
  address->host = std::string(text.substr(0, colon));
  return true;
}

absl::Status CannotListen(absl::string_view flag, const Address& address) {
  if (!address.socket_path.empty()) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address.ToString(),
                     ": set TMPDIR to a folder that can hold a socket"));
  }
  return absl::UnavailableError(absl::StrCat(
      "cannot listen on ", address.ToString(), " (", flag,
      "): the port is already in use or not permitted, or the host is not "
      "this machine"));
}

}  // namespace shardplan::server
