// The flags of the CLI, besides those of connect.h. A command lists those that
// it reads, beyond --json.
#ifndef SHARDPLAN_CLIENT_CLI_FLAGS_H_
#define SHARDPLAN_CLIENT_CLI_FLAGS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/flags/declare.h"
#include "absl/strings/string_view.h"

ABSL_DECLARE_FLAG(bool, json);

ABSL_DECLARE_FLAG(std::string, mesh);
ABSL_DECLARE_FLAG(bool, reverse);
ABSL_DECLARE_FLAG(std::string, processes);
ABSL_DECLARE_FLAG(std::optional<int32_t>, limit);

ABSL_DECLARE_FLAG(std::string, policy);
ABSL_DECLARE_FLAG(bool, explain);
ABSL_DECLARE_FLAG(std::string, gap);
ABSL_DECLARE_FLAG(std::string, html);
ABSL_DECLARE_FLAG(std::string, device);
ABSL_DECLARE_FLAG(std::string, devices);
ABSL_DECLARE_FLAG(std::string, devices_per_node);
ABSL_DECLARE_FLAG(std::string, device_memory);
ABSL_DECLARE_FLAG(std::string, node_bandwidth);
ABSL_DECLARE_FLAG(std::string, network_bandwidth);
ABSL_DECLARE_FLAG(std::string, links);
ABSL_DECLARE_FLAG(std::string, flops);
ABSL_DECLARE_FLAG(std::string, memory_bandwidth);
ABSL_DECLARE_FLAG(std::string, memory);

namespace shardplan::cli {

// The value of the flag with this name. It is empty if the flag is not given.
std::string FlagText(absl::string_view name);

// As users type it: "--tensor" for tensor, and "--limit" for job_limit.
std::string AsTyped(absl::string_view name);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_FLAGS_H_
