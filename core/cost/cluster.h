// What communication and kernels cost. docs/reference/cost-model.md states the
// model.
#ifndef SHARDPLAN_CORE_COST_CLUSTER_H_
#define SHARDPLAN_CORE_COST_CLUSTER_H_

#include <cstdint>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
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

// A cluster as a request states it. A rate of 0 takes its default.
struct ClusterSpec {
  absl::InlinedVector<Link, 4> links;  // Per mesh dim. Empty: kDefaultLink.
  double flops_per_second = 0;
  double memory_bytes_per_second = 0;
  int64_t memory_bytes = 0;
};

inline constexpr Link kDefaultLink = {.bytes_per_second = 50e9,
                                      .latency_seconds = 10e-6};
inline constexpr double kDefaultFlopsPerSecond = 400e12;
inline constexpr double kDefaultMemoryBytesPerSecond = 2e12;

// Processes that run a collective together.
struct ProcessGroup {
  double processes = 1;
  Link link;  // The least bandwidth and the most latency of its mesh dims.

  // Of a step before which the first process holds `local_bytes`.
  Cost StepCost(StepKind kind, double local_bytes) const {
    if (processes == 1 || kind >= StepKind::kSlice) return {};
    double bytes = local_bytes;
    if (kind != StepKind::kPermute) bytes *= processes - 1;
    if (kind != StepKind::kPermute && kind != StepKind::kAllGather) {
      bytes /= processes;
    }
    if (kind == StepKind::kAllReduce) bytes *= 2;
    return {.communication_seconds =
                link.latency_seconds + bytes / link.bytes_per_second,
            .bytes_sent = bytes,
            .collectives = 1};
  }
};

// The machines under one mesh. Its rates keep every cost finite.
class Cluster {
 public:
  // Checks `spec` and fills in defaults. Errors are about "cluster.<field>".
  static absl::StatusOr<Cluster> Create(const ProcessMesh& mesh,
                                        ClusterSpec spec = {});

  const Link& link(int mesh_dim) const { return spec_.links[mesh_dim]; }
  double flops_per_second() const { return spec_.flops_per_second; }
  double memory_bytes_per_second() const {
    return spec_.memory_bytes_per_second;
  }
  // The budget per process. 0: none.
  int64_t memory_bytes() const { return spec_.memory_bytes; }

  ProcessGroup GroupOf(const ProcessMesh& mesh, MeshDimSet mesh_dims) const;

 private:
  explicit Cluster(ClusterSpec spec) : spec_(std::move(spec)) {}

  ClusterSpec spec_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_CLUSTER_H_
