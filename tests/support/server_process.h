// The real shardplan-server, run for a test.
#ifndef SHARDPLAN_TESTS_SUPPORT_SERVER_PROCESS_H_
#define SHARDPLAN_TESTS_SUPPORT_SERVER_PROCESS_H_

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/support/subprocess.h"

namespace shardplan {

class ServerProcess {
 public:
  // The server binary, for tests that expect it not to start.
  static std::string Path();

  // Starts a server on free loopback ports and waits until it is ready.
  // `flags` come last, so they may override --listen and --metrics_listen. If
  // the server exits instead, the error holds what it printed.
  static absl::StatusOr<std::unique_ptr<ServerProcess>> Start(
      const std::vector<std::string>& flags = {});

  ~ServerProcess() { Stop(); }

  // HOST:PORT of the gRPC service and of /metrics.
  const std::string& address() const { return address_; }
  const std::string& metrics_address() const { return metrics_address_; }
  pid_t pid() const { return process_->pid(); }

  // For sending other signals, and for reading standard error after Stop.
  Subprocess& process() { return *process_; }

  // Sends SIGTERM and waits. Returns the exit code, or -1 if a signal ended
  // the server. May be called again.
  int Stop();

 private:
  explicit ServerProcess(std::unique_ptr<Subprocess> process)
      : process_(std::move(process)) {}

  std::unique_ptr<Subprocess> process_;
  std::string address_;
  std::string metrics_address_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_SUPPORT_SERVER_PROCESS_H_
