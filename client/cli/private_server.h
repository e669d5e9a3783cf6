// A server for this process alone. client/python/shardplan/_private_server.py
// does the same for Python.
#ifndef SHARDPLAN_CLIENT_CLI_PRIVATE_SERVER_H_
#define SHARDPLAN_CLIENT_CLI_PRIVATE_SERVER_H_

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace shardplan::cli {

// Whether anything accepts connections on that port of 127.0.0.1.
bool IsListening(uint16_t port);

// Ends with this object, or else with this process.
class PrivateServer {
 public:
  // Runs the shardplan-server that is beside this program, or else in PATH,
  // and waits until it is ready. NOT_FOUND if there is none.
  static absl::StatusOr<std::unique_ptr<PrivateServer>> Start();

  PrivateServer(const PrivateServer&) = delete;
  PrivateServer& operator=(const PrivateServer&) = delete;
  ~PrivateServer();

  std::string target() const { return "unix:" + socket_path_; }

  // If the server has ended, the error says how.
  absl::Status CheckRunning() const;

 private:
  explicit PrivateServer(int output) : output_(output) {}

  absl::Status WaitUntilReady();

  int output_;  // The server's standard output and error.
  pid_t pid_ = 0;
  std::string socket_path_;
};

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PRIVATE_SERVER_H_
