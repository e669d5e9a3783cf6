// A bound on reshards that knows their order of work: what is cheap while the
// shards are small, and which link must carry them once they are large.
#ifndef SHARDPLAN_CORE_RESHARD_OUTLINE_H_
#define SHARDPLAN_CORE_RESHARD_OUTLINE_H_

#include <cstddef>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "core/base/stop.h"
#include "core/reshard/distance.h"
#include "core/reshard/step_graph.h"

namespace shardplan {

// A placement without the places of its cuts.
struct Outline {
  MeshDimSet cutting;
  MeshDimSet partial;
  // Those of both that do as in the target: they hold its kind of partial, or
  // cut its tensor dim inside as many pieces. Other cuts are *loose*.
  MeshDimSet settled;
};

// The distance from every outline to a target's. Each step between placements
// is one between their outlines that costs no more, and there are far fewer of
// those: 4 to the power of the mesh's rank at most.
class OutlineDistances {
 public:
  static constexpr int kMaxMeshDims = 6;

  // `graph` has no unit dims, and at most kMaxMeshDims others.
  OutlineDistances(const StepGraph& graph, const DistAttr& target,
                   WorkMeter& meter);

  Distance From(const Outline& outline) const {
    return distances_[IndexOf(outline)];
  }

 private:
  class Builder;

  size_t IndexOf(const Outline& outline) const {
    return spread_[(outline.cutting | outline.settled).bits()] +
           2 * spread_[(outline.partial | outline.settled).bits()];
  }

  // By the bits of a MeshDimSet: a base-4 digit of 1 for each member.
  std::vector<size_t> spread_;
  std::vector<Distance> distances_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_OUTLINE_H_
