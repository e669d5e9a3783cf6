#ifndef SHARDPLAN_CORE_RESHARD_SEARCH_H_
#define SHARDPLAN_CORE_RESHARD_SEARCH_H_

#include <cstdint>
#include <limits>
#include <optional>
#include <queue>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/reshard/bound.h"
#include "core/reshard/reshard.h"
#include "core/reshard/step_graph.h"

namespace shardplan {

// Whether local steps alone lead from `source` to `target`.
bool OnlyAdds(const DistAttr& source, const DistAttr& target);

// Shortest paths from one placement of a tensor, found best first and only as
// far as they are asked for. The mesh, cluster and meter must outlive it.
class ReshardSearch {
 public:
  static constexpr double kAnySeconds = std::numeric_limits<double>::infinity();

  // The cheapest reshard to one target, by a search that heads for it (A*).
  static absl::StatusOr<Reshard> Plan(const ProcessMesh& mesh,
                                      const Cluster& cluster,
                                      const TensorSpec& tensor,
                                      const DistAttr& target, WorkMeter& meter);

  // For any number of targets within `ends`, which share the work (Dijkstra).
  ReshardSearch(const ProcessMesh& mesh, const Cluster& cluster,
                const TensorSpec& tensor, const PathEnds& ends,
                WorkMeter& meter);
  ReshardSearch(const ReshardSearch&) = delete;
  ReshardSearch& operator=(const ReshardSearch&) = delete;

  // The cheapest reshard to `target`. May give none if that takes more than
  // `most_seconds`. After an error, the search is of no more use.
  absl::StatusOr<std::optional<Reshard>> To(const DistAttr& target,
                                            double most_seconds);

  // No more than that reshard takes, up to rounding, without searching.
  double LeastSeconds(const DistAttr& target) const;

 private:
  struct Node {
    PackedPlacement placement;
    Distance reached;  // By the best path so far.
    Distance left;     // At least.
    int32_t parent;
    bool expanded = false;
    // The best way here that ends in a PERMUTE: that step's mesh dims, the
    // distance to its start, and the seconds to its end.
    MeshDimSet rival_dims;
    Distance rival;
    double rival_seconds = kAnySeconds;
  };
  struct Waiting {
    double weight;  // Of the whole path through the node, at least.
    int16_t steps;
    int16_t steps_left;
    int32_t node;

    bool operator>(const Waiting& other) const {
      return std::tie(weight, steps, steps_left, node) >
             std::tie(other.weight, other.steps, other.steps_left, other.node);
    }
  };

  // Returns the node.
  Node& Reach(PackedPlacement placement, Distance reached, int32_t parent);
  StepGraph::Wanted UsefulSteps(const Node& node) const;
  absl::Status Expand(int32_t index);
  // The node of `goal` once its path is final, or -1.
  absl::StatusOr<int32_t> Settle(PackedPlacement goal, double most_seconds);

  DistAttr source_;
  StepGraph graph_;
  PackedPlacement start_;
  WorkMeter& meter_;
  std::optional<DistanceBound> bound_;
  std::vector<Node> nodes_;
  absl::flat_hash_map<PackedPlacement, int32_t> index_of_;
  std::priority_queue<Waiting, std::vector<Waiting>, std::greater<>> queue_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_SEARCH_H_
