// What communication and kernels cost. docs/reference/cost-model.md states the
// model. The searches prune by this contract, which cost_test.cc checks:
// 1. Stated rates are the best case. The model only adds to them.
// 2. No cost falls as a shard grows.
// 3. A kernel with 1/n of the work takes at least 1/n of the time.
// 4. No collective along a mesh dim beats Cluster::link of that mesh dim.
// 5. A PERMUTE has the least bandwidth and the most latency that a PERMUTE
//    along any one of its mesh dims has.
#ifndef SHARDPLAN_CORE_COST_CLUSTER_H_
#define SHARDPLAN_CORE_COST_CLUSTER_H_

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/cost/devices.h"
#include "core/placement/mesh.h"

namespace shardplan {

// On the mesh's first process, the busiest. Nothing overlaps.
struct Cost {
  double communication_seconds = 0;
  double compute_seconds = 0;
  double bytes_sent = 0;
  int64_t collectives = 0;  // Those among more than one process.

  double seconds() const { return communication_seconds + compute_seconds; }

  Cost& operator+=(const Cost& other) {
    communication_seconds += other.communication_seconds;
    compute_seconds += other.compute_seconds;
    bytes_sent += other.bytes_sent;
    collectives += other.collectives;
    return *this;
  }
  bool operator==(const Cost&) const = default;
};

// Numbered as on the wire.
enum class StepKind : uint8_t {
  kAllReduce = 1,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kPermute,
  kSlice,
  kMakePartial,
};

// "ALL_GATHER".
absl::string_view StepKindName(StepKind kind);

struct Link {
  double bytes_per_second = 0;
  double latency_seconds = 0;
};

// A preset, and what a request overrides of its Device.
struct Hardware {
  std::string device;
  int64_t devices = 0;  // 0: as many as the mesh needs.
  std::optional<int64_t> devices_per_node;
  std::optional<int64_t> memory_bytes;
  std::optional<double> memory_bytes_per_second;
  std::optional<double> flops_per_second;
  std::optional<double> node_bytes_per_second;
  std::optional<double> network_bytes_per_second;
};

// While a collective runs beside kernels, it takes this share of their speed:
// it occupies some of the device's cores and of its memory bus. This is the
// mean slowdown that arXiv 2507.03114 measured on four kinds of GPU.
inline constexpr double kContention = 0.19;

// How a machine falls short of its raw rates. cost.proto explains each field.
struct Overheads {
  double attention_share = 0;
  double optimizer_share = 0;
  double launch_seconds = 0;
  double update_seconds = 0;
  double contention = 0;
  double bucket_share = 0;
};

// A cluster as a request states it. A rate of 0 takes its default.
struct ClusterSpec {
  absl::InlinedVector<Link, 4> links;  // Per mesh dim. Empty: kDefaultLink.
  double flops_per_second = 0;
  double memory_bytes_per_second = 0;
  int64_t memory_bytes = 0;
  std::optional<Hardware> hardware;  // In place of the links and both rates.
  std::optional<Sustained> sustained;
  std::optional<Overheads> overheads;
};

inline constexpr Link kDefaultLink = {.bytes_per_second = 50e9,
                                      .latency_seconds = 10e-6};
inline constexpr double kDefaultFlopsPerSecond = 400e12;
inline constexpr double kDefaultMemoryBytesPerSecond = 2e12;

// Processes that run a collective together.
struct ProcessGroup {
  double processes = 1;
  std::array<Link, 5> links;  // For each collective, in StepKind's order.
  double ramp_seconds = 0;  // The most that is lost by starting at half speed.

  // One whose collectives all run on `link`, at its full rate.
  static ProcessGroup Plain(double processes, Link link) {
    return {processes, {link, link, link, link, link}};
  }

  // Of a step before which the first process holds `local_bytes`.
  Cost StepCost(StepKind kind, double local_bytes) const {
    if (processes == 1 || kind >= StepKind::kSlice) return {};
    double bytes = local_bytes;
    if (kind != StepKind::kPermute) bytes *= processes - 1;
    if (kind != StepKind::kPermute && kind != StepKind::kAllGather) {
      bytes /= processes;
    }
    if (kind == StepKind::kAllReduce) bytes *= 2;
    const Link& link = links[static_cast<int>(kind) - 1];
    const double sending = bytes / link.bytes_per_second;
    return {.communication_seconds = link.latency_seconds + sending +
                                     std::min(sending, ramp_seconds),
            .bytes_sent = bytes,
            .collectives = 1};
  }
};

// The preset with its overrides. Errors are about the fields of `hardware`.
absl::StatusOr<Device> SettleDevice(const Hardware& hardware);

// The fields of `given`, and where one is 0, that of `fallback`. Errors are
// about its fields.
absl::StatusOr<Sustained> SettleSustained(const Sustained& given,
                                          const Sustained& fallback);

// As in "64 h100 devices of 80 GiB, 8 to a node".
std::string DescribeDevices(const Device& device, int64_t count);

// The machines under one mesh. Its rates keep every cost finite.
class Cluster {
 public:
  // Checks `spec` and fills in defaults. Errors are about "cluster.<field>".
  static absl::StatusOr<Cluster> Create(const ProcessMesh& mesh,
                                        ClusterSpec spec = {});

  // The preset with its overrides. Null with raw rates.
  const Device* device() const { return device_ ? &*device_ : nullptr; }
  // With a device: as the request says, and no share is 0.
  const Sustained& sustained() const { return sustained_; }
  // As the request says, and neither a share nor the contention is 0.
  const Overheads& overheads() const { return overheads_; }
  // The most bandwidth and the least latency of any collective that spans
  // `mesh_dim`, alone or with others.
  const Link& link(int mesh_dim) const { return spec_.links[mesh_dim]; }
  double flops_per_second() const { return spec_.flops_per_second; }
  // What a kernel reaches that only reads and writes.
  double memory_bytes_per_second() const {
    return spec_.memory_bytes_per_second;
  }
  // The budget per process, be it given or the device's default. 0: none.
  int64_t memory_bytes() const { return spec_.memory_bytes; }

  // As a tensor finds it whose collectives share their latency with others.
  Cluster ForBuckets() const;

  // `mesh` is the cluster's, in which some sizes may have been set to 1.
  ProcessGroup GroupOf(const ProcessMesh& mesh, MeshDimSet mesh_dims) const;

 private:
  explicit Cluster(ClusterSpec spec) : spec_(std::move(spec)) {}

  static absl::StatusOr<Cluster> OfHardware(const ProcessMesh& mesh,
                                            const ClusterSpec& spec);

  ClusterSpec spec_;  // Of raw rates, even where there is a device.
  std::optional<Device> device_;
  Sustained sustained_;
  Overheads overheads_ = {.attention_share = 1,
                          .optimizer_share = 1,
                          .contention = kContention,
                          .bucket_share = 1};
  absl::InlinedVector<int64_t, 4> ranks_per_node_;  // By mesh dim.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_CLUSTER_H_
