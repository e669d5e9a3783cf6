#ifndef SHARDPLAN_CORE_RESHARD_BOUND_H_
#define SHARDPLAN_CORE_RESHARD_BOUND_H_

#include <array>
#include <cstdint>

#include "core/reshard/step_graph.h"

namespace shardplan {

// The length of a path of steps.
struct Distance {
  double seconds = 0;
  int steps = 0;

  Distance operator+(const Distance& other) const {
    return {seconds + other.seconds, steps + other.steps};
  }
};

// Says how far a placement is from one target at least. It prices even shards,
// which uneven ones never undercut.
class DistanceBound {
 public:
  // `graph` must outlive it.
  DistanceBound(const StepGraph& graph, PackedPlacement target);

  Distance From(PackedPlacement from) const;

 private:
  // A mesh dim's role, and if it cuts, the pieces that its tensor dim has
  // outside that cut and in all.
  struct Use {
    Role role;
    int32_t outer_pieces;
    int32_t pieces;
  };
  using Uses = std::array<Use, kMaxMeshRank.value>;  // By mesh dim.

  // Returns how many pieces the whole tensor is in.
  int32_t FindUses(PackedPlacement placement, Uses& uses) const;

  const StepGraph& graph_;
  Uses target_;
  std::array<int32_t, kMaxTensorRank.value> target_pieces_;  // By tensor dim.
  int target_cut_dims_ = 0;
  double total_bytes_;
  double target_bytes_;  // Per process.
  double finest_bytes_;  // Per process, when every mesh dim cuts.
  Link best_link_;       // The most bandwidth and the least latency.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_BOUND_H_
