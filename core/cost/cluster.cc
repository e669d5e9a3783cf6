#include "core/cost/cluster.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// Far beyond any machine, yet no sum of costs within them overflows.
constexpr double kLeastRate = 1e-100;
constexpr double kMostLatencySeconds = 1e100;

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

}  // namespace

absl::string_view StepKindName(StepKind kind) {
  constexpr absl::string_view kNames[] = {
      "ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL",
      "PERMUTE",    "SLICE",      "MAKE_PARTIAL"};
  return kNames[static_cast<int>(kind) - 1];
}

absl::StatusOr<Cluster> Cluster::Create(const ProcessMesh& mesh,
                                        ClusterSpec spec) {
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
  if (spec.memory_bytes < 0) {
    return Invalid("cluster.memory_bytes: got ", spec.memory_bytes,
                   ", but a budget is positive, or 0 for none");
  }
  return Cluster(std::move(spec));
}

ProcessGroup Cluster::GroupOf(const ProcessMesh& mesh,
                              MeshDimSet mesh_dims) const {
  ProcessGroup group = {.link = {std::numeric_limits<double>::infinity(), 0}};
  for (const int mesh_dim : mesh_dims) {
    group.processes *= static_cast<double>(mesh.size(mesh_dim));
    group.link = {
        std::min(group.link.bytes_per_second, link(mesh_dim).bytes_per_second),
        std::max(group.link.latency_seconds, link(mesh_dim).latency_seconds)};
  }
  return group;
}

}  // namespace shardplan
