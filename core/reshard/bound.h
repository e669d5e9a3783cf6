#ifndef SHARDPLAN_CORE_RESHARD_BOUND_H_
#define SHARDPLAN_CORE_RESHARD_BOUND_H_

#include <array>
#include <cstdint>
#include <optional>

#include "core/base/stop.h"
#include "core/reshard/distance.h"
#include "core/reshard/outline.h"
#include "core/reshard/step_graph.h"

namespace shardplan {

// Says how far a placement is from one target at least.
class DistanceBound {
 public:
  // `graph` must outlive it.
  DistanceBound(const StepGraph& graph, PackedPlacement target);

  Distance From(PackedPlacement from) const;

  // Whether a search that has met so many `placements` should call Sharpen.
  bool IsWorthSharpening(size_t placements) const;
  // Makes the bound far tighter, at the cost of a table.
  void Sharpen(WorkMeter& meter);

 private:
  // A mesh dim's role, and if it cuts, the pieces that its tensor dim has
  // outside that cut and in all.
  struct Use {
    MeshRole role;
    int32_t outer_pieces;
    int32_t pieces;
  };
  using Uses = std::array<Use, kMaxMeshRank.value>;  // By mesh dim.

  // Returns how many pieces the whole tensor is in.
  int32_t FindUses(PackedPlacement placement, Uses& uses) const;

  // From the bytes that must arrive and the links that must be crossed. It
  // prices even shards, which uneven ones never undercut.
  Distance ByTraffic(const Uses& uses, int32_t all_pieces) const;
  Outline OutlineOf(const Uses& uses) const;

  const StepGraph& graph_;
  PackedPlacement goal_;
  std::optional<OutlineDistances> outlines_;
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
