#include "core/reshard/bound.h"

#include <algorithm>
#include <limits>

namespace shardplan {

DistanceBound::DistanceBound(const StepGraph& graph, PackedPlacement target)
    : graph_(graph),
      goal_(target),
      total_bytes_(static_cast<double>(ElementCount(graph.shape())) *
                   ByteSize(graph.dtype())),
      target_bytes_(total_bytes_ / FindUses(target, target_)),
      finest_bytes_(total_bytes_ /
                    static_cast<double>(graph.mesh().process_count())),
      best_link_{0, std::numeric_limits<double>::infinity()} {
  target_pieces_.fill(1);
  for (const int mesh_dim : graph.mesh_dims()) {
    const Use& use = target_[mesh_dim];
    if (use.role.is_cut() && use.role.depth() == 0 && use.pieces > 1) {
      target_pieces_[use.role.dim()] = use.pieces;
      ++target_cut_dims_;
    }
    const Link& link = graph.cluster().link(mesh_dim);
    best_link_ = {std::max(best_link_.bytes_per_second, link.bytes_per_second),
                  std::min(best_link_.latency_seconds, link.latency_seconds)};
  }
}

int32_t DistanceBound::FindUses(PackedPlacement placement, Uses& uses) const {
  MeshDimSet cutting;
  for (const int mesh_dim : graph_.mesh_dims()) {
    uses[mesh_dim] = {placement[mesh_dim], 1, 1};
    if (uses[mesh_dim].role.is_cut()) cutting.insert(mesh_dim);
  }
  int32_t all_pieces = 1;
  for (const int mesh_dim : cutting) {
    const MeshRole role = uses[mesh_dim].role;
    const auto size = static_cast<int32_t>(graph_.mesh().size(mesh_dim));
    all_pieces *= size;
    for (const int other : cutting) {
      Use& use = uses[other];
      if (use.role.dim() != role.dim()) continue;
      use.pieces *= size;
      if (use.role.depth() > role.depth()) use.outer_pieces *= size;
    }
  }
  return all_pieces;
}

bool DistanceBound::IsWorthSharpening(size_t placements) const {
  constexpr int kLeastMeshDims = 4;  // Smaller searches end soon enough.
  const int mesh_dims = graph_.mesh_dims().size();
  return !outlines_ && mesh_dims >= kLeastMeshDims &&
         mesh_dims <= OutlineDistances::kMaxMeshDims &&
         placements >= size_t{1} << 2 * mesh_dims;
}

void DistanceBound::Sharpen(WorkMeter& meter) {
  outlines_.emplace(graph_, graph_.Unpack(goal_), meter);
}

Outline DistanceBound::OutlineOf(const Uses& uses) const {
  Outline outline;
  for (const int mesh_dim : graph_.mesh_dims()) {
    const Use& use = uses[mesh_dim];
    const Use& wanted = target_[mesh_dim];
    if (use.role == MeshRole()) continue;
    (use.role.is_cut() ? outline.cutting : outline.partial).insert(mesh_dim);
    if (use.role.dim() == wanted.role.dim() &&
        use.role.partial() == wanted.role.partial() &&
        use.outer_pieces == wanted.outer_pieces) {
      outline.settled.insert(mesh_dim);
    }
  }
  return outline;
}

Distance DistanceBound::From(PackedPlacement from) const {
  Uses uses;
  const Distance by_traffic = ByTraffic(uses, FindUses(from, uses));
  if (!outlines_) return by_traffic;
  Distance by_outline = outlines_->From(OutlineOf(uses));
  // No path has fewer steps, however long it takes.
  by_outline.steps = std::max(by_outline.steps, by_traffic.steps);
  return IsShorter(by_outline, by_traffic) ? by_traffic : by_outline;
}

Distance DistanceBound::ByTraffic(const Uses& uses, int32_t all_pieces) const {
  // Only ALL_GATHER makes shards larger, and it sends what they gain.
  double bytes = target_bytes_ - total_bytes_ / all_pieces;
  // A step takes cuts from one tensor dim at most, and gives cuts to one.
  int losing_dims = 0;
  int gaining_dims = target_cut_dims_;
  bool moves = false, reduces = false, makes_partial = false;
  double latency = 0;
  double slow_link_seconds = 0;  // Beyond what the best link would take.
  for (const int mesh_dim : graph_.mesh_dims()) {
    const Use& use = uses[mesh_dim];
    const Use& wanted = target_[mesh_dim];
    if (wanted.role.partial() != Reduce::kNone && wanted.role != use.role) {
      makes_partial = true;
    }
    if (use.role.is_cut() && use.role.depth() == 0) {
      const int32_t pieces = target_pieces_[use.role.dim()];
      if (pieces % use.pieces != 0) ++losing_dims;
      if (pieces > 1 && use.pieces % pieces == 0) --gaining_dims;
    }
    const auto size = static_cast<double>(graph_.mesh().size(mesh_dim));
    if (size == 1) continue;
    double crossing_bytes = finest_bytes_ * (size - 1);
    if (use.role.is_cut()) {
      if (use.role.dim() != wanted.role.dim()) {
        // Some process holds at most 1/size of its target block.
        bytes = std::max(bytes, target_bytes_ * (size - 1) / size);
      } else if (use.outer_pieces == wanted.outer_pieces) {
        continue;
      }
      crossing_bytes /= size;
    } else if (use.role == MeshRole() || use.role == wanted.role) {
      continue;
    } else {
      // The reduction, and then gathering what it scattered.
      bytes = std::max(bytes, target_bytes_ + finest_bytes_ * (size - 2));
      reduces = true;
    }
    // This mesh dim must take part in a collective.
    moves = true;
    const Link& link = graph_.cluster().link(mesh_dim);
    bytes = std::max(bytes, crossing_bytes);
    latency = std::max(latency, link.latency_seconds);
    slow_link_seconds = std::max(
        slow_link_seconds, crossing_bytes / link.bytes_per_second -
                               crossing_bytes / best_link_.bytes_per_second);
  }
  const int collectives =
      std::max(losing_dims + (reduces ? 1 : 0), moves ? 1 : 0);
  const int steps =
      std::max(collectives, gaining_dims) + (makes_partial ? 1 : 0);
  if (!moves) return {0, steps};
  return {latency + (collectives - 1) * best_link_.latency_seconds +
              bytes / best_link_.bytes_per_second + slow_link_seconds,
          steps};
}

}  // namespace shardplan
