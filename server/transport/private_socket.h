#ifndef SHARDPLAN_SERVER_TRANSPORT_PRIVATE_SOCKET_H_
#define SHARDPLAN_SERVER_TRANSPORT_PRIVATE_SOCKET_H_

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "server/options/address.h"

namespace shardplan::server {

// A place for a Unix socket, in a new folder that no other user can enter.
// The destructor removes both.
class PrivateSocket {
 public:
  // Under $TMPDIR if a socket can be there, and else under /tmp.
  static absl::StatusOr<std::unique_ptr<PrivateSocket>> Create();

  PrivateSocket(const PrivateSocket&) = delete;
  PrivateSocket& operator=(const PrivateSocket&) = delete;
  ~PrivateSocket();

  Address address() const;

 private:
  explicit PrivateSocket(std::string folder) : folder_(std::move(folder)) {}

  std::string folder_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_PRIVATE_SOCKET_H_
