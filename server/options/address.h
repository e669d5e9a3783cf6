#ifndef SHARDPLAN_SERVER_OPTIONS_ADDRESS_H_
#define SHARDPLAN_SERVER_OPTIONS_ADDRESS_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace shardplan::server {

// Where to listen. Usable as an abseil flag, written HOST:PORT.
struct Address {
  std::string host;  // An IPv6 address is in brackets.
  int port = 0;      // 0: any free one.
  // If set, a Unix socket in place of those two. No flag sets it.
  std::string socket_path;

  std::string ToString() const {
    return socket_path.empty() ? absl::StrCat(host, ":", port)
                               : absl::StrCat("unix:", socket_path);
  }
};

bool AbslParseFlag(absl::string_view text, Address* address,
                   std::string* error);
inline std::string AbslUnparseFlag(const Address& address) {
  return address.ToString();
}

// The error for a failure to listen on what `flag` names.
absl::Status CannotListen(absl::string_view flag, const Address& address);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_OPTIONS_ADDRESS_H_
