#include "core/reshard/steps.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "core/placement/local.h"

namespace shardplan {
namespace {

Cuts Ascending(MeshDimSet mesh_dims) {
  Cuts list;
  for (const int mesh_dim : mesh_dims) list.push_back(mesh_dim);
  return list;
}

// The mesh dims that pick another chunk in `to` than in `from`.
MeshDimSet ChangedRoles(const ProcessMesh& mesh, const DistAttr& from,
                        const DistAttr& to) {
  using Roles = std::array<std::pair<size_t, int64_t>, kMaxMeshRank.value>;
  const auto roles_in = [&mesh](const DistAttr& dist_attr) {
    Roles roles = {};
    for (size_t dim = 0; dim < dist_attr.cuts.size(); ++dim) {
      int64_t outer_pieces = 1;
      for (const int mesh_dim : dist_attr.cuts[dim]) {
        roles[mesh_dim] = {dim, outer_pieces};
        outer_pieces *= mesh.size(mesh_dim);
      }
    }
    return roles;
  };
  const Roles before = roles_in(from);
  const Roles after = roles_in(to);
  MeshDimSet changed;
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    if (before[mesh_dim] != after[mesh_dim]) changed.insert(mesh_dim);
  }
  if (!changed.empty()) return changed;
  // Then only neighbours of size 1 have changed places.
  for (size_t dim = 0; dim < from.cuts.size(); ++dim) {
    auto other = to.cuts[dim].begin();
    for (const int mesh_dim : from.cuts[dim]) {
      if (mesh_dim != *other) changed.insert(mesh_dim);
      ++other;
    }
  }
  return changed;
}

// The step between two different placements, if one can join them, without its
// result and cost. Cuts that make as many pieces must make the same chunks.
std::optional<ReshardStep> FindStep(const ProcessMesh& mesh,
                                    const DistAttr& from, const DistAttr& to) {
  const MeshDimSet held = from.partials.mesh_dims();
  const MeshDimSet reduced = held - to.partials.mesh_dims();
  const MeshDimSet made = to.partials.mesh_dims() - held;
  for (const int mesh_dim : held - reduced) {
    if (from.partials[mesh_dim] != to.partials[mesh_dim]) return {};
  }
  ReshardStep step = {};
  Cuts lost, gained;
  bool simple = true, equal_pieces = true;
  for (int dim = 0; dim < std::ssize(from.cuts); ++dim) {
    const Cuts before = from.cuts[dim], after = to.cuts[dim];
    if (before == after) continue;
    equal_pieces = equal_pieces && mesh.Pieces(before) == mesh.Pieces(after);
    if (lost.empty() && before.StartsWith(after)) {
      lost = before.From(after.size());
      step.gathered_dim = dim;
    } else if (gained.empty() && after.StartsWith(before)) {
      gained = after.From(before.size());
      step.scattered_dim = dim;
    } else {
      simple = false;
    }
  }
  const auto as = [&step](StepKind kind, Cuts mesh_dims) {
    step.kind = kind;
    step.mesh_dims = mesh_dims;
    return step;
  };
  if (!reduced.empty() || !made.empty()) {
    if (!simple || !lost.empty()) return {};
    if (reduced.empty()) {
      if (!gained.empty()) return {};
      return as(StepKind::kMakePartial, Ascending(made));
    }
    if (!made.empty()) return {};
    if (gained.empty()) return as(StepKind::kAllReduce, Ascending(reduced));
    if (gained.ToSet() != reduced) return {};
    return as(StepKind::kReduceScatter, gained);
  }
  if (simple && lost.empty()) return as(StepKind::kSlice, gained);
  if (simple && gained.empty()) return as(StepKind::kAllGather, lost);
  if (simple && gained == lost) return as(StepKind::kAllToAll, lost);
  if (!equal_pieces) return {};
  step = {};
  return as(StepKind::kPermute, Ascending(ChangedRoles(mesh, from, to)));
}

std::optional<ReshardStep> StepBetween(const StepGraph& graph,
                                       const DistAttr& from,
                                       const DistAttr& to) {
  std::optional<ReshardStep> step = FindStep(graph.mesh(), from, to);
  if (!step) return step;
  step->result = to;
  step->cost = graph.cluster()
                   .GroupOf(graph.mesh(), step->mesh_dims.ToSet())
                   .StepCost(step->kind, LocalBytes(graph.mesh(), graph.shape(),
                                                    graph.dtype(), from));
  return step;
}

Reshard Join(const StepGraph& graph, const Path& path) {
  Reshard reshard;
  reshard.steps.reserve(path.size() - 1);
  for (size_t i = 1; i < path.size(); ++i) {
    reshard.steps.push_back(*StepBetween(graph, path[i - 1], path[i]));
    reshard.cost += reshard.steps.back().cost;
  }
  return reshard;
}

// Finds few steps that carry a source's and a target's mesh dims of size 1
// along a path that lacks them, at that path's cost. Each of its placements is
// tried with those mesh dims left out, or put where either end has them.
class UnitDimRouter {
 public:
  UnitDimRouter(const StepGraph& graph, const DistAttr& source,
                const DistAttr& target)
      : graph_(graph), source_(source), target_(target) {}

  Path Route(const Path& bare_path, WorkMeter& meter) && {
    const Reshard bare = Join(graph_, bare_path);
    size_t previous = 0;
    for (size_t i = 0; i < bare_path.size(); ++i) {
      const size_t first = waypoints_.size();
      AddWaypoints(bare_path[i]);
      if (i == 0) waypoints_[Find(first, source_)].steps = 0;
      for (size_t from = previous; from < first; ++from) {
        Leave(from, first, bare.steps[i - 1].cost);
      }
      // Free steps among the new waypoints, from the nearest first.
      for (int steps = 0; steps <= MostSteps(first); ++steps) {
        for (size_t from = first; from < waypoints_.size(); ++from) {
          if (waypoints_[from].steps == steps) Leave(from, first, Cost());
        }
      }
      meter.Add((waypoints_.size() - previous) * (waypoints_.size() - first));
      previous = first;
    }
    Path path;
    for (size_t at = Find(previous, target_);; at = waypoints_[at].parent) {
      path.push_back(waypoints_[at].placement);
      if (waypoints_[at].steps == 0) break;
    }
    std::reverse(path.begin(), path.end());
    return path;
  }

 private:
  static constexpr int kUnreached = -1;
  struct Waypoint {
    DistAttr placement;
    int steps = kUnreached;
    size_t parent = 0;
  };

  bool IsUnit(int mesh_dim) const {
    return !graph_.mesh_dims().contains(mesh_dim);
  }

  size_t Find(size_t first, const DistAttr& placement) const {
    while (first < waypoints_.size() &&
           waypoints_[first].placement != placement) {
      ++first;
    }
    return first;
  }

  int MostSteps(size_t first) const {
    int most = kUnreached;
    for (size_t i = first; i < waypoints_.size(); ++i) {
      most = std::max(most, waypoints_[i].steps);
    }
    return most;
  }

  // `bare` with the unit dims of `model`, as far as the two agree. Sets `fits`
  // to whether they agree throughout.
  Cuts Dress(Cuts bare, Cuts model, bool& fits) const {
    Cuts dressed;
    fits = true;
    for (const int mesh_dim : model) {
      if (!IsUnit(mesh_dim)) {
        fits = !bare.empty() && *bare.begin() == mesh_dim;
        if (!fits) break;
        bare = bare.From(1);
      }
      dressed.push_back(mesh_dim);
    }
    fits = fits && bare.empty();
    dressed.Append(bare);
    return dressed;
  }

  void AddWaypoints(const DistAttr& bare) {
    const size_t first = waypoints_.size();
    const DistAttr* const models[] = {&source_, &target_, &bare};
    for (const DistAttr* preferred : models) {
      for (const DistAttr* fallback : models) {
        DistAttr dressed = bare;
        for (size_t dim = 0; dim < bare.cuts.size(); ++dim) {
          bool fits = false;
          Cuts& cuts = dressed.cuts[dim];
          cuts = Dress(bare.cuts[dim], preferred->cuts[dim], fits);
          if (!fits) cuts = Dress(bare.cuts[dim], fallback->cuts[dim], fits);
        }
        for (const DistAttr* model : models) {
          AddWaypoint(first, dressed, model->partials);
        }
      }
    }
  }

  // Adds `placement` with the unit dims' `partials`, if it is valid and new.
  void AddWaypoint(size_t first, DistAttr placement, const Partials& partials) {
    MeshDimSet cutting;
    for (const Cuts cuts : placement.cuts) {
      if (!(cutting & cuts.ToSet()).empty()) return;
      cutting |= cuts.ToSet();
    }
    for (const int mesh_dim : partials.mesh_dims() - cutting) {
      if (IsUnit(mesh_dim) &&
          placement.partials.CanMixWith(partials[mesh_dim])) {
        placement.partials.Add(mesh_dim, partials[mesh_dim]);
      }
    }
    if (Find(first, placement) == waypoints_.size()) {
      waypoints_.push_back({std::move(placement)});
    }
  }

  // Tries the steps of `cost` from one waypoint to those from `first` on.
  void Leave(size_t from, size_t first, const Cost& cost) {
    const Waypoint& start = waypoints_[from];
    if (start.steps == kUnreached) return;
    for (size_t i = first; i < waypoints_.size(); ++i) {
      Waypoint& end = waypoints_[i];
      if (end.steps != kUnreached && end.steps <= start.steps + 1) continue;
      const auto step = StepBetween(graph_, start.placement, end.placement);
      if (!step || step->cost != cost) continue;
      end.steps = start.steps + 1;
      end.parent = from;
    }
  }

  const StepGraph& graph_;
  const DistAttr& source_;
  const DistAttr& target_;
  std::vector<Waypoint> waypoints_;  // Those of each bare placement in turn.
};

}  // namespace

Reshard StepsAlong(const StepGraph& graph, const DistAttr& source,
                   const Path& path, const DistAttr& target, WorkMeter& meter) {
  constexpr int64_t kWorkPerStep = 16;
  meter.Add(kWorkPerStep * std::ssize(path));
  if (path.front() == source && path.back() == target) return Join(graph, path);
  return Join(graph, UnitDimRouter(graph, source, target).Route(path, meter));
}

}  // namespace shardplan
