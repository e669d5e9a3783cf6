#include "client/cli/flags.h"

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/reflection.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

ABSL_FLAG(bool, json, false, "print each response as a line of JSON");

ABSL_FLAG(std::string, mesh, "", "the mesh, such as dp=4,tp=8 or 4x8");
ABSL_FLAG(bool, reverse, false, "place the inputs to suit the outputs");
ABSL_FLAG(std::string, processes, "",
          "show only these process ids, such as 0,9");
ABSL_FLAG(std::optional<int32_t>, limit, std::nullopt,
          "how many to list; 0 is as many as the server allows");

ABSL_FLAG(std::string, policy, "", "how to choose: cheapest or propagate");
ABSL_FLAG(bool, explain, false, "say why, what must move, and what it costs");
ABSL_FLAG(std::string, gap, "",
          "stop this close to the lower bound, such as 0.1% or 0.001");
ABSL_FLAG(std::string, html, "", "also write a report to this HTML file");
ABSL_FLAG(std::string, device, "", "a device preset, such as h100 or b200");
ABSL_FLAG(std::string, devices, "", "how many devices there are");
ABSL_FLAG(std::string, devices_per_node, "",
          "how many devices share a node's fast links");
ABSL_FLAG(std::string, device_memory, "",
          "all of a device's memory, such as 96GiB");
ABSL_FLAG(std::string, node_bandwidth, "",
          "a device's link to its node, such as 450GB/s");
ABSL_FLAG(std::string, network_bandwidth, "",
          "a device's link to other nodes, such as 50GB/s");
ABSL_FLAG(std::string, links, "",
          "a link per mesh dim, or one for all: 50GB/s+20us,450GB/s+5us");
ABSL_FLAG(std::string, flops, "", "a process's flops per second, such as 700T");
ABSL_FLAG(std::string, memory_bandwidth, "",
          "a process's memory bandwidth, such as 3TB/s");
ABSL_FLAG(std::string, memory, "",
          "a process's memory budget, such as 80GB, or none");

namespace shardplan::cli {

std::string FlagText(absl::string_view name) {
  return absl::FindCommandLineFlag(name)->CurrentValue();
}

std::string AsTyped(absl::string_view name) {
  return absl::StrCat("--", absl::StripPrefix(name, "job_"));
}

}  // namespace shardplan::cli
