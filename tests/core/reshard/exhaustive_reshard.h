// The step rules and costs of docs/reference/cost-model.md, written as plainly
// as can be: every pair of placements is asked whether one step joins it.
#ifndef SHARDPLAN_TESTS_CORE_RESHARD_EXHAUSTIVE_RESHARD_H_
#define SHARDPLAN_TESTS_CORE_RESHARD_EXHAUSTIVE_RESHARD_H_

#include <optional>
#include <vector>

#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"
#include "core/reshard/reshard.h"

namespace shardplan {

// Every valid placement of `rank` dims whose partials are of `kinds`.
std::vector<DistAttr> AllPlacements(const ProcessMesh& mesh, int rank,
                                    ReduceSet kinds);

class ExhaustiveReshard {
 public:
  struct Length {
    double seconds;
    int steps;
  };

  // The mesh and the cluster must outlive it.
  ExhaustiveReshard(const ProcessMesh& mesh, const Cluster& cluster,
                    const Shape& shape, DType dtype, ReduceSet kinds);

  const std::vector<DistAttr>& placements() const { return placements_; }

  // The step that joins two placements, if there is one.
  std::optional<ReshardStep> Step(const DistAttr& from,
                                  const DistAttr& to) const;

  // The shortest path to each placement, by Dijkstra's algorithm.
  std::vector<Length> From(size_t source) const;

 private:
  struct Edge {
    size_t to;
    double seconds;
  };

  std::optional<ReshardStep> Permute(const DistAttr& from,
                                     const DistAttr& to) const;
  Cost CostOf(const ReshardStep& step, const DistAttr& from) const;

  const ProcessMesh& mesh_;
  const Cluster& cluster_;
  Shape shape_;
  DType dtype_;
  std::vector<DistAttr> placements_;
  std::vector<std::vector<Edge>> edges_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_RESHARD_EXHAUSTIVE_RESHARD_H_
