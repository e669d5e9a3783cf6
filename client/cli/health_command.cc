#include <iostream>

#include "client/cli/command.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::Status Health(const Invocation& call) {
  if (!call.arguments.empty()) {
    return absl::InvalidArgumentError("health takes no arguments");
  }
  ASSIGN_OR_RETURN(const bool serving, call.client.IsServing());
  const char* const status = serving ? "SERVING" : "NOT_SERVING";
  if (call.json) {
    std::cout << R"({"status":")" << status << "\"}\n";
  } else {
    std::cout << status << "\n";
  }
  return serving ? absl::OkStatus()
                 : absl::FailedPreconditionError("the server is stopping");
}

}  // namespace

Command HealthCommand() {
  return {.name = "health",
          .summary = "exit with 0 only if the server reports SERVING",
          .help =
              "Usage:\n  shardplan health\n\n"
              "--server may also be the server's --health_listen, which needs "
              "no TLS flags.\n",
          .run = Health,
          .is_about_server = true};
}

}  // namespace shardplan::cli
