#include "core/reshard/reshard_table.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"
#include "core/reshard/step_graph.h"

namespace shardplan {
namespace {

// These are mostly for memory, so that the limit on work bounds that too.
constexpr int64_t kWorkPerNode = 512;
constexpr int64_t kWorkPerEdge = 36;
constexpr int64_t kWorkPerCell = 16;
// This is for time. Where chunks are uneven, most tries find no edge, and each
// takes as long as relaxing this many edges.
constexpr int64_t kWorkPerTry = 13;

// The seconds from one placement to several targets. They share each pass over
// the edges, in vector registers, which beats a priority queue for each.
constexpr size_t kLanes = 16;
using Lanes = std::array<double, kLanes>;

// All of a StepGraph that some placements lead to, with its nodes numbered.
class StoredGraph {
 public:
  explicit StoredGraph(StepGraph& graph) : graph_(graph) {}

  size_t size() const { return nodes_.size(); }

  std::vector<int32_t> AddAll(absl::Span<const DistAttr> placements) {
    std::vector<int32_t> nodes;
    nodes.reserve(placements.size());
    for (const DistAttr& placement : placements) {
      nodes.push_back(Add(graph_.Pack(placement)));
    }
    return nodes;
  }

  absl::Status Complete(WorkMeter& meter) {
    while (first_edge_.size() <= size()) {
      RETURN_IF_ERROR(graph_.ForEachStep(
          nodes_[first_edge_.size() - 1],
          {.wide_local_steps = false, .work_per_try = kWorkPerTry}, meter,
          [&](PackedPlacement to, StepKind, MeshDimSet, double seconds) {
            const size_t known = size();
            edges_.push_back({seconds, Add(to)});
            meter.Add(size() > known ? kWorkPerNode : kWorkPerEdge);
          }));
      first_edge_.push_back(edges_.size());
    }
    return absl::OkStatus();
  }

  // Lowers each node's `seconds` through its edges until none changes
  // (Bellman-Ford), in passes of alternate direction.
  absl::Status Relax(absl::Span<Lanes> seconds, WorkMeter& meter) const {
    for (bool changed = true, forward = false; changed; forward = !forward) {
      meter.Add(std::ssize(edges_));
      RETURN_IF_ERROR(meter.Check());
      changed = false;
      for (size_t i = 0; i < size(); ++i) {
        changed |= RelaxNode(forward ? i : size() - 1 - i, seconds);
      }
    }
    return absl::OkStatus();
  }

 private:
  struct Edge {
    double seconds;
    int32_t to;
  };

  int32_t Add(PackedPlacement placement) {
    const auto [found, is_new] = index_of_.try_emplace(placement, size());
    if (is_new) nodes_.push_back(placement);
    return found->second;
  }

  bool RelaxNode(size_t node, absl::Span<Lanes> seconds) const {
    Lanes best = seconds[node];
    for (size_t i = first_edge_[node]; i < first_edge_[node + 1]; ++i) {
      const Edge edge = edges_[i];
      const Lanes& onward = seconds[edge.to];
#pragma GCC unroll 8
      for (size_t lane = 0; lane < kLanes; ++lane) {
        const double through = edge.seconds + onward[lane];
        best[lane] = best[lane] < through ? best[lane] : through;
      }
    }
    return std::exchange(seconds[node], best) != best;
  }

  StepGraph& graph_;
  std::vector<PackedPlacement> nodes_;
  absl::flat_hash_map<PackedPlacement, int32_t> index_of_;
  std::vector<Edge> edges_;
  std::vector<size_t> first_edge_ = {0};  // Per node, and then the end.
};

}  // namespace

absl::StatusOr<ReshardTable> ReshardTable::Create(
    const ProcessMesh& mesh, const Cluster& cluster, ShapeView shape,
    DType dtype, absl::Span<const DistAttr> sources,
    absl::Span<const DistAttr> targets, const Stop& stop) {
  WorkMeter meter("process_mesh", kMaxReshardTableWork, stop);
  meter.Add(kWorkPerCell * std::ssize(sources) * std::ssize(targets));
  RETURN_IF_ERROR(meter.Check());

  PathEnds ends;
  for (const DistAttr& source : sources) ends.AddSource(source);
  for (const DistAttr& target : targets) ends.AddTarget(target);
  ends.mesh_dims = {};  // Unit dims matter only to the number of steps.
  StepGraph steps(mesh, cluster, shape, dtype, ends);
  StoredGraph graph(steps);
  const std::vector<int32_t> source_nodes = graph.AddAll(sources);
  const std::vector<int32_t> target_nodes = graph.AddAll(targets);
  RETURN_IF_ERROR(graph.Complete(meter));

  ReshardTable table(sources.size(), targets.size());
  Lanes unreached;
  unreached.fill(std::numeric_limits<double>::infinity());
  std::vector<Lanes> seconds;
  for (size_t first = 0; first < targets.size(); first += kLanes) {
    const size_t lanes = std::min(kLanes, targets.size() - first);
    seconds.assign(graph.size(), unreached);
    for (size_t lane = 0; lane < lanes; ++lane) {
      seconds[target_nodes[first + lane]][lane] = 0;
    }
    RETURN_IF_ERROR(graph.Relax(absl::MakeSpan(seconds), meter));
    for (size_t source = 0; source < sources.size(); ++source) {
      std::copy_n(seconds[source_nodes[source]].begin(), lanes,
                  &table.seconds_[source * targets.size() + first]);
    }
  }
  return table;
}

}  // namespace shardplan
