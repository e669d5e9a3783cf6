#include "client/cli/request_flags.h"

#include <string>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/cli/flags.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"
#include "core/base/counted.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

absl::StatusOr<v1::Policy> ParsePolicy(absl::string_view text) {
  v1::Policy policy = v1::POLICY_UNSPECIFIED;
  v1::Policy_Parse(absl::AsciiStrToUpper(text), &policy);
  if (policy != v1::POLICY_UNSPECIFIED) return policy;
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text, "', but expected cheapest or propagate"));
}

absl::StatusOr<int32_t> ParseDeviceCount(absl::string_view text) {
  int32_t count = 0;
  if (absl::SimpleAtoi(text, &count) && count > 0) return count;
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text, "', but expected a whole number, 1 or more"));
}

// Leaves `value` alone if the flag is not given.
template <typename Parser, typename Value>
absl::Status Read(const absl::Flag<std::string>& flag, Parser parse,
                  Value& value) {
  const std::string text = absl::GetFlag(flag);
  if (text.empty()) return absl::OkStatus();
  const auto parsed = parse(text);
  if (!parsed.ok()) {
    return At(absl::StrCat("--", absl::GetFlagReflectionHandle(flag).Name()),
              parsed.status());
  }
  value = *parsed;
  return absl::OkStatus();
}

absl::StatusOr<v1::Hardware> ReadHardware() {
  std::optional<int32_t> devices, per_node;
  std::optional<int64_t> memory;
  std::optional<double> node, network;
  RETURN_IF_ERROR(Read(FLAGS_devices, ParseDeviceCount, devices));
  RETURN_IF_ERROR(Read(FLAGS_devices_per_node, ParseDeviceCount, per_node));
  RETURN_IF_ERROR(Read(FLAGS_device_memory, ParseBudget, memory));
  RETURN_IF_ERROR(Read(FLAGS_node_bandwidth, ParseBytesPerSecond, node));
  RETURN_IF_ERROR(Read(FLAGS_network_bandwidth, ParseBytesPerSecond, network));
  v1::Hardware hardware;
  hardware.set_device(absl::GetFlag(FLAGS_device));
  hardware.set_devices(devices.value_or(0));
  if (per_node) hardware.set_devices_per_node(*per_node);
  if (memory) hardware.set_memory_bytes(*memory);
  if (node) hardware.set_node_bytes_per_second(*node);
  if (network) hardware.set_network_bytes_per_second(*network);
  return hardware;
}

}  // namespace

std::vector<absl::string_view> WithLinkFlags(
    std::vector<absl::string_view> flags) {
  flags.insert(flags.end(), {"device", "devices", "devices_per_node",
                             "node_bandwidth", "network_bandwidth", "links"});
  return flags;
}

absl::StatusOr<RequestFlags> RequestFlags::Parse() {
  RequestFlags flags;
  RETURN_IF_ERROR(Read(FLAGS_policy, ParsePolicy, flags.policy_));
  RETURN_IF_ERROR(Read(FLAGS_gap, ParseGap, flags.gap_));
  ASSIGN_OR_RETURN(flags.hardware_, ReadHardware());
  RETURN_IF_ERROR(Read(FLAGS_links, ParseLinks, flags.links_));
  RETURN_IF_ERROR(Read(FLAGS_flops, ParseFlops, flags.flops_per_second_));
  RETURN_IF_ERROR(Read(FLAGS_memory_bandwidth, ParseBytesPerSecond,
                       flags.memory_bytes_per_second_));
  RETURN_IF_ERROR(Read(FLAGS_memory, ParseBudget, flags.memory_bytes_));
  return flags;
}

bool RequestFlags::SetsCluster() const {
  return hardware_.ByteSizeLong() > 0 || !links_.empty() ||
         flops_per_second_.has_value() ||
         memory_bytes_per_second_.has_value() || memory_bytes_.has_value();
}

void RequestFlags::SetChoice(v1::InferSpmdRequest& request) const {
  if (policy_.has_value()) request.set_policy(*policy_);
  if (absl::GetFlag(FLAGS_explain)) request.set_explain(true);
}

void RequestFlags::ApplyTo(v1::Hardware& hardware) const {
  hardware.MergeFrom(hardware_);
  if (flops_per_second_) hardware.set_flops_per_second(*flops_per_second_);
  if (memory_bytes_per_second_) {
    hardware.set_memory_bytes_per_second(*memory_bytes_per_second_);
  }
}

absl::Status RequestFlags::SetHardware(v1::Cluster& cluster) const {
  v1::Hardware& hardware = *cluster.mutable_hardware();
  ApplyTo(hardware);
  if (hardware.device().empty()) {
    return absl::InvalidArgumentError(
        "--device: got none, but the other flags of the hardware need one");
  }
  if (!links_.empty()) {
    return absl::InvalidArgumentError(
        "--links: a device has links of its own; set --node_bandwidth and "
        "--network_bandwidth instead");
  }
  if (memory_bytes_ == 0) {
    return absl::InvalidArgumentError(
        "--memory: got none, but a device always has a budget; give a size");
  }
  if (!hardware_.device().empty()) {
    cluster.clear_links();
    cluster.clear_flops_per_second();
    cluster.clear_memory_bytes_per_second();
    cluster.clear_overheads();
  }
  return absl::OkStatus();
}

template <typename Request>
absl::Status RequestFlags::SetCluster(Request& request) const {
  if (!SetsCluster()) return absl::OkStatus();
  v1::Cluster& cluster = *request.mutable_cluster();
  cluster.set_memory_bytes(memory_bytes_.value_or(cluster.memory_bytes()));
  if (cluster.has_hardware() || hardware_.ByteSizeLong() > 0) {
    return SetHardware(cluster);
  }
  const int mesh_rank = request.process_mesh().shape_size();
  if (links_.size() > 1 && std::ssize(links_) != mesh_rank) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--links: got ", links_.size(), ", but the mesh has ",
        Counted(mesh_rank, "dim"), "; give a link for each, or one for all"));
  }
  if (!links_.empty()) {
    cluster.clear_links();
    for (int dim = 0; dim < mesh_rank; ++dim) {
      *cluster.add_links() = links_[dim % links_.size()];
    }
  }
  cluster.set_flops_per_second(
      flops_per_second_.value_or(cluster.flops_per_second()));
  cluster.set_memory_bytes_per_second(
      memory_bytes_per_second_.value_or(cluster.memory_bytes_per_second()));
  return absl::OkStatus();
}

absl::Status RequestFlags::ApplyTo(v1::InferSpmdRequest& request) const {
  SetChoice(request);
  if (SetsCluster() && request.policy() != v1::CHEAPEST && !request.explain()) {
    return absl::InvalidArgumentError(
        "--device, --links, --flops and --memory_bandwidth price nothing "
        "without "
        "--policy=cheapest or --explain");
  }
  return SetCluster(request);
}

absl::Status RequestFlags::ApplyTo(v1::ListStrategiesRequest& request) const {
  request.set_limit(absl::GetFlag(FLAGS_limit).value_or(request.limit()));
  // The server says best that the call is missing.
  if (!request.has_request()) return absl::OkStatus();
  SetChoice(*request.mutable_request());
  return SetCluster(*request.mutable_request());
}

absl::Status RequestFlags::ApplyTo(v1::PlanReshardRequest& request) const {
  return SetCluster(request);
}

absl::Status RequestFlags::ApplyTo(v1::PlanGraphRequest& request) const {
  if (policy_.has_value()) request.set_policy(*policy_);
  if (gap_.has_value()) {
    if (request.policy() == v1::PROPAGATE) {
      return absl::InvalidArgumentError(
          "--gap needs --policy=cheapest: PROPAGATE does not search");
    }
    request.set_relative_gap(*gap_);
  }
  return SetCluster(request);
}

}  // namespace shardplan::cli
