// One tensor's placements as the nodes of a graph whose edges are steps.
#ifndef SHARDPLAN_CORE_RESHARD_STEP_GRAPH_H_
#define SHARDPLAN_CORE_RESHARD_STEP_GRAPH_H_

#include <array>
#include <cstdint>
#include <limits>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/numeric/int128.h"
#include "absl/status/status.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"

namespace shardplan {

// What one mesh dim does in a placement. By default, it holds copies.
class MeshRole {
 public:
  static constexpr int kBits = 10;

  MeshRole() = default;
  explicit MeshRole(unsigned code) : code_(code) {}
  static MeshRole Partial(Reduce kind) {
    return MeshRole(static_cast<unsigned>(kind));
  }
  // `depth` cuts of `dim` lie outside this one.
  static MeshRole Cut(int dim, int depth) {
    return MeshRole((dim + 1) * kRow + depth);
  }

  bool is_cut() const { return code_ >= kRow; }
  int dim() const { return static_cast<int>(code_ / kRow) - 1; }  // Or -1.
  int depth() const { return static_cast<int>(code_ % kRow); }
  Reduce partial() const { return static_cast<Reduce>(is_cut() ? 0 : code_); }
  unsigned code() const { return code_; }
  bool operator==(const MeshRole&) const = default;

 private:
  static constexpr unsigned kRow = 16;
  static_assert(kMaxMeshRank.value <= kRow &&
                (kMaxTensorRank.value + 1) * kRow <= 1 << kBits);

  unsigned code_ = 0;
};

// A placement packed into a role per mesh dim.
class PackedPlacement {
 public:
  MeshRole operator[](int mesh_dim) const {
    return MeshRole(static_cast<unsigned>(bits_ >> MeshRole::kBits * mesh_dim) &
                    kMask);
  }
  PackedPlacement With(int mesh_dim, MeshRole role) const {
    PackedPlacement other = *this;
    other.bits_ ^= absl::uint128((*this)[mesh_dim].code() ^ role.code())
                   << MeshRole::kBits * mesh_dim;
    return other;
  }

  bool operator==(const PackedPlacement&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, PackedPlacement placement) {
    return H::combine(std::move(state), placement.bits_);
  }

 private:
  static constexpr unsigned kMask = (1 << MeshRole::kBits) - 1;
  static_assert(kMaxMeshRank.value * MeshRole::kBits <= 128);

  absl::uint128 bits_ = 0;
};

// What the placements at the ends of the wanted paths may use. The graph leaves
// out steps that no shortest path between such placements needs.
struct PathEnds {
  void AddSource(const DistAttr& source);
  void AddTarget(const DistAttr& target);

  MeshDimSet mesh_dims;
  SmallSet<int, uint64_t> cut_dims;
  std::array<ReduceSet, kMaxMeshRank.value> target_kinds;  // By mesh dim.
};

// Mesh dims of size 1, or unit dims, change no cost and multiply the nodes. So
// the graph has only those that the ends use, and none if it would then have
// more than kMaxRankWithUnitDims mesh dims.
class StepGraph {
 public:
  static constexpr int kMaxRankWithUnitDims = 3;

  struct Wanted {
    // Local steps over several mesh dims. They save steps, but no time.
    bool wide_local_steps = true;
    // Only the PERMUTEs that would take more than `rival_lead` seconds longer
    // if they also spanned `rival_dims`.
    MeshDimSet rival_dims;
    double rival_lead = -std::numeric_limits<double>::infinity();
    // What the meter counts for each step that is tried, whether or not it
    // turns out to be one.
    int64_t work_per_try = 1;
  };
  using Visit = absl::FunctionRef<void(PackedPlacement, StepKind, MeshDimSet,
                                       double seconds)>;

  // The mesh and the cluster must outlive it. Every size is known.
  StepGraph(const ProcessMesh& mesh, const Cluster& cluster, ShapeView shape,
            DType dtype, const PathEnds& ends);

  const ProcessMesh& mesh() const { return mesh_; }
  const Cluster& cluster() const { return cluster_; }
  const Shape& shape() const { return shape_; }
  DType dtype() const { return dtype_; }
  MeshDimSet mesh_dims() const { return mesh_dims_; }
  const ProcessGroup& group(MeshDimSet mesh_dims) const {
    return groups_[mesh_dims.bits()];
  }
  bool has_unit_dims() const { return has_unit_dims_; }

  PackedPlacement Pack(const DistAttr& dist_attr) const;
  DistAttr Unpack(PackedPlacement placement) const;

  // Shows `visit` each step from `from`, until the meter's error.
  absl::Status ForEachStep(PackedPlacement from, Wanted wanted,
                           WorkMeter& meter, Visit visit);

 private:
  class Expansion;

  // Whether two lists of cuts with as many pieces make the same chunks.
  // Calls `tick` for each chunk that it compares, and gives up if that fails.
  bool MakeEqualChunks(int64_t size, Cuts a, Cuts b,
                       absl::FunctionRef<bool()> tick);

  const ProcessMesh& mesh_;
  const Cluster& cluster_;
  Shape shape_;
  DType dtype_;
  PathEnds ends_;
  MeshDimSet mesh_dims_;
  bool has_unit_dims_ = false;
  absl::InlinedVector<ProcessGroup, 8> groups_;  // By the bits of a MeshDimSet.
  // Per tensor dim: the nearest earlier one that serves as well for holding
  // cuts on the way, or -1.
  absl::InlinedVector<int, 6> twins_;
  absl::flat_hash_map<std::tuple<int64_t, Cuts, Cuts>, bool> equal_chunks_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_STEP_GRAPH_H_
