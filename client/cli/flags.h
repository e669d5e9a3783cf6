// Every flag of the CLI. A command lists those that it reads, beyond the three
// that all take.
#ifndef SHARDPLAN_CLIENT_CLI_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_FLAGS_H_

#include <string>

#include "absl/flags/declare.h"
#include "absl/time/time.h"

ABSL_DECLARE_FLAG(std::string, server);
ABSL_DECLARE_FLAG(absl::Duration, timeout);
ABSL_DECLARE_FLAG(bool, json);

ABSL_DECLARE_FLAG(std::string, mesh);
ABSL_DECLARE_FLAG(bool, reverse);
ABSL_DECLARE_FLAG(std::string, processes);

#endif  // SHARDPLAN_CLIENT_CLI_FLAGS_H_
