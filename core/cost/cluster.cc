#include "core/cost/cluster.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/cost/efficiency.h"
#include "core/cost/nodes.h"

namespace shardplan {
namespace {

// Far beyond any machine, yet no sum of costs within them overflows.
constexpr double kLeastRate = 1e-100;
constexpr double kMostLatencySeconds = 1e100;
constexpr double kMostDeviceRate = 1e100;

// A plan leaves one part in so many of a device's memory to the driver, the
// communication library and the allocator's fragments.
constexpr int64_t kReserveParts = 10;

int64_t UsableBytes(const Device& device) {
  return device.memory_bytes - device.memory_bytes / kReserveParts;
}

// Errors are about `field`.
absl::Status SettleRate(absl::string_view field, double fallback,
                        double& rate) {
  if (rate == 0) rate = fallback;
  if (std::isfinite(rate) && rate >= kLeastRate) return absl::OkStatus();
  return Invalid(field, ": got ", rate, ", but a rate is finite and at least ",
                 kLeastRate, ", or 0 for the default");
}

absl::Status SettleLink(Link& link) {
  RETURN_IF_ERROR(SettleRate("bytes_per_second", kDefaultLink.bytes_per_second,
                             link.bytes_per_second));
  if (link.latency_seconds >= 0 &&
      link.latency_seconds <= kMostLatencySeconds) {
    return absl::OkStatus();
  }
  return Invalid("latency_seconds: got ", link.latency_seconds,
                 ", but a latency is from 0 to ", kMostLatencySeconds);
}

absl::Status Override(absl::string_view field, std::optional<double> given,
                      double& rate) {
  rate = given.value_or(rate);
  if (rate >= kLeastRate && rate <= kMostDeviceRate) return absl::OkStatus();
  return Invalid(field, ": got ", rate, ", but a rate is from ", kLeastRate,
                 " to ", kMostDeviceRate, ", or unset for the preset's");
}

absl::Status Override(absl::string_view field, std::optional<int64_t> given,
                      int64_t& count) {
  count = given.value_or(count);
  if (count > 0) return absl::OkStatus();
  return Invalid(field, ": got ", count,
                 ", but it is 1 or more, or unset for the preset's");
}

// These two leave `settled` alone if `given` is 0.
absl::Status OverrideShare(absl::string_view of, double given,
                           double& settled) {
  constexpr double kLeastShare = 1e-3, kMostShare = 4;
  if (given == 0) return absl::OkStatus();
  settled = given;
  if (given >= kLeastShare && given <= kMostShare) return absl::OkStatus();
  return Invalid(of, "_share: got ", given, ", but a share is from ",
                 kLeastShare, " to ", kMostShare, ", or 0 to leave it alone");
}

absl::Status OverrideUpToOne(absl::string_view field, double given,
                             double& settled) {
  if (given == 0) return absl::OkStatus();
  settled = given;
  if (given > 0 && given <= 1) return absl::OkStatus();
  return Invalid(field, ": got ", given, ", but it is from 0 to 1");
}

absl::Status Override(const Overheads& given, Overheads& settled) {
  RETURN_IF_ERROR(OverrideShare("attention", given.attention_share,
                                settled.attention_share));
  RETURN_IF_ERROR(OverrideShare("optimizer", given.optimizer_share,
                                settled.optimizer_share));
  RETURN_IF_ERROR(
      OverrideShare("bucket", given.bucket_share, settled.bucket_share));
  RETURN_IF_ERROR(OverrideUpToOne("launch_seconds", given.launch_seconds,
                                  settled.launch_seconds));
  RETURN_IF_ERROR(OverrideUpToOne("update_seconds", given.update_seconds,
                                  settled.update_seconds));
  return OverrideUpToOne("contention", given.contention, settled.contention);
}

absl::StatusOr<Device> FindPreset(absl::string_view name) {
  for (const Device& preset : DevicePresets()) {
    if (absl::EqualsIgnoreCase(preset.name, name)) return preset;
  }
  const auto append_name = [](std::string* text, const Device& preset) {
    absl::StrAppend(text, preset.name);
  };
  return Invalid("device: got ", Quote(name), ", but the presets are ",
                 absl::StrJoin(DevicePresets(), ", ", append_name));
}

// A mesh with ids of its own may use only some of the devices.
absl::Status CheckDeviceCount(const ProcessMesh& mesh, int64_t devices) {
  if (devices == 0) return absl::OkStatus();
  const int64_t processes = mesh.process_count();
  if (devices < processes || (devices > processes && mesh.has_default_ids())) {
    return Invalid("devices: got ", devices, ", but the mesh has ", processes,
                   processes == 1 ? " process" : " processes");
  }
  for (int64_t i = 0; i < processes && !mesh.has_default_ids(); ++i) {
    if (mesh.ProcessId(i) < devices) continue;
    return Invalid("devices: got ", devices,
                   ", but the mesh has the process id ", mesh.ProcessId(i));
  }
  return absl::OkStatus();
}

absl::Status CheckNoRawRates(const ClusterSpec& spec) {
  const auto refuse = [](absl::string_view field, auto got,
                         absl::string_view instead) {
    return Invalid("cluster.", field, ": got ", got,
                   ", but cluster.hardware takes its place; leave it out, or "
                   "set cluster.hardware.",
                   instead);
  };
  if (!spec.links.empty()) {
    return refuse("links", spec.links.size(),
                  "node_bytes_per_second and network_bytes_per_second");
  }
  if (spec.flops_per_second != 0) {
    return refuse("flops_per_second", spec.flops_per_second,
                  "flops_per_second");
  }
  if (spec.memory_bytes_per_second != 0) {
    return refuse("memory_bytes_per_second", spec.memory_bytes_per_second,
                  "memory_bytes_per_second");
  }
  if (spec.overheads) {
    return Invalid(
        "cluster.overheads: got one, but cluster.hardware has its own; leave "
        "it out, or set cluster.sustained");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Device> SettleDevice(const Hardware& hardware) {
  ASSIGN_OR_RETURN(Device device, FindPreset(hardware.device));
  RETURN_IF_ERROR(Override("devices_per_node", hardware.devices_per_node,
                           device.devices_per_node));
  RETURN_IF_ERROR(
      Override("memory_bytes", hardware.memory_bytes, device.memory_bytes));
  RETURN_IF_ERROR(Override("memory_bytes_per_second",
                           hardware.memory_bytes_per_second,
                           device.memory_bytes_per_second));
  RETURN_IF_ERROR(Override("flops_per_second", hardware.flops_per_second,
                           device.flops_per_second));
  RETURN_IF_ERROR(Override("node_bytes_per_second",
                           hardware.node_bytes_per_second,
                           device.node_bytes_per_second));
  RETURN_IF_ERROR(Override("network_bytes_per_second",
                           hardware.network_bytes_per_second,
                           device.network_bytes_per_second));
  return device;
}

absl::StatusOr<Sustained> SettleSustained(const Sustained& given,
                                          const Sustained& fallback) {
  Sustained settled = fallback;
  for (const auto& [field, share] :
       {std::pair("matmul", &Sustained::matmul_share),
        std::pair("attention", &Sustained::attention_share),
        std::pair("memory", &Sustained::memory_share),
        std::pair("node", &Sustained::node_share),
        std::pair("network", &Sustained::network_share)}) {
    RETURN_IF_ERROR(OverrideShare(field, given.*share, settled.*share));
  }
  RETURN_IF_ERROR(OverrideUpToOne("launch_seconds", given.launch_seconds,
                                  settled.launch_seconds));
  return settled;
}

std::string DescribeDevices(const Device& device, int64_t count) {
  constexpr double kGiB = 1 << 30;
  return absl::StrFormat(
      "%d %s device%s of %.4g GiB%s", count, device.name, count == 1 ? "" : "s",
      static_cast<double>(device.memory_bytes) / kGiB,
      count > device.devices_per_node
          ? absl::StrCat(", ", device.devices_per_node, " to a node")
          : "");
}

absl::string_view StepKindName(StepKind kind) {
  constexpr absl::string_view kNames[] = {
      "ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL",
      "PERMUTE",    "SLICE",      "MAKE_PARTIAL"};
  return kNames[static_cast<int>(kind) - 1];
}

absl::StatusOr<Cluster> Cluster::Create(const ProcessMesh& mesh,
                                        ClusterSpec spec) {
  if (spec.memory_bytes < 0) {
    return Invalid("cluster.memory_bytes: got ", spec.memory_bytes,
                   ", but a budget is positive, or 0 for none");
  }
  if (spec.hardware) return OfHardware(mesh, spec);
  if (spec.sustained) {
    return Invalid(
        "cluster.sustained: got one, but there is no cluster.hardware");
  }
  if (spec.links.empty()) spec.links.assign(mesh.rank(), kDefaultLink);
  if (std::ssize(spec.links) != mesh.rank()) {
    return Invalid("cluster.links: got ", spec.links.size(),
                   ", but the mesh has ", mesh.rank(),
                   " dims and needs a link for each, or none at all");
  }
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    const absl::Status status = SettleLink(spec.links[mesh_dim]);
    if (!status.ok()) return Within(Indexed("cluster.links", mesh_dim), status);
  }
  RETURN_IF_ERROR(SettleRate("cluster.flops_per_second", kDefaultFlopsPerSecond,
                             spec.flops_per_second));
  RETURN_IF_ERROR(SettleRate("cluster.memory_bytes_per_second",
                             kDefaultMemoryBytesPerSecond,
                             spec.memory_bytes_per_second));
  const Overheads given = spec.overheads.value_or(Overheads());
  Cluster cluster(std::move(spec));
  RETURN_IF_ERROR(
      Within("cluster.overheads", Override(given, cluster.overheads_)));
  return cluster;
}

absl::StatusOr<Cluster> Cluster::OfHardware(const ProcessMesh& mesh,
                                            const ClusterSpec& spec) {
  RETURN_IF_ERROR(CheckNoRawRates(spec));
  absl::StatusOr<Device> device = SettleDevice(*spec.hardware);
  const absl::Status status =
      device.ok() ? CheckDeviceCount(mesh, spec.hardware->devices)
                  : device.status();
  if (!status.ok()) return Within("cluster.hardware", status);
  const absl::StatusOr<Sustained> sustained =
      SettleSustained(spec.sustained.value_or(Sustained()), {1, 1, 1, 1, 1, 0});
  if (!sustained.ok()) return Within("cluster.sustained", sustained.status());
  device->node_bytes_per_second *= sustained->node_share;
  device->network_bytes_per_second *= sustained->network_share;
  Cluster cluster(
      {.flops_per_second =
           device->flops_per_second *
           std::max({1.0, sustained->matmul_share, sustained->attention_share}),
       .memory_bytes_per_second = kStreamingShare * sustained->memory_share *
                                  device->memory_bytes_per_second,
       .memory_bytes =
           spec.memory_bytes > 0 ? spec.memory_bytes : UsableBytes(*device)});
  cluster.device_ = *device;
  cluster.sustained_ = *sustained;
  double most_per_node = 1;
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    cluster.ranks_per_node_.push_back(
        RanksPerNode(mesh, mesh_dim, device->devices_per_node));
    most_per_node *= static_cast<double>(cluster.ranks_per_node_.back());
  }
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    const bool crosses =
        cluster.ranks_per_node_[mesh_dim] < mesh.size(mesh_dim);
    cluster.spec_.links.push_back(BestLinkOn(*device, crosses, most_per_node));
  }
  return cluster;
}

Cluster Cluster::ForBuckets() const {
  Cluster cluster = *this;
  for (Link& link : cluster.spec_.links) {
    link.latency_seconds *= overheads_.bucket_share;
  }
  return cluster;
}

ProcessGroup Cluster::GroupOf(const ProcessMesh& mesh,
                              MeshDimSet mesh_dims) const {
  double processes = 1;
  for (const int mesh_dim : mesh_dims) {
    processes *= static_cast<double>(mesh.size(mesh_dim));
  }
  if (device_) {
    int64_t per_node = 1;
    for (const int mesh_dim : mesh_dims) {
      per_node *= std::min(ranks_per_node_[mesh_dim], mesh.size(mesh_dim));
    }
    return GroupOn(*device_, processes, static_cast<double>(per_node));
  }
  Link worst = {std::numeric_limits<double>::infinity(), 0};
  for (const int mesh_dim : mesh_dims) {
    worst = {std::min(worst.bytes_per_second, link(mesh_dim).bytes_per_second),
             std::max(worst.latency_seconds, link(mesh_dim).latency_seconds)};
  }
  return ProcessGroup::Plain(processes, worst);
}

}  // namespace shardplan
