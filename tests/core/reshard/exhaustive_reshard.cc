#include "tests/core/reshard/exhaustive_reshard.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/placement/shards.h"

namespace shardplan {
namespace {

Cuts Joined(Cuts outer, Cuts inner) {
  outer.Append(inner);
  return outer;
}

Cuts Listed(MeshDimSet mesh_dims) {
  Cuts list;
  for (const int mesh_dim : mesh_dims) list.push_back(mesh_dim);
  return list;
}

Partials Without(const Partials& partials, MeshDimSet mesh_dims) {
  Partials rest;
  for (const int mesh_dim : partials.mesh_dims() - mesh_dims) {
    rest.Add(mesh_dim, partials[mesh_dim]);
  }
  return rest;
}

std::vector<int64_t> Chunks(const ProcessMesh& mesh, int64_t size, Cuts cuts) {
  std::vector<int64_t> chunks = {size};
  for (const int mesh_dim : cuts) {
    std::vector<int64_t> finer;
    for (int64_t rest : chunks) {
      const int64_t full = CeilDivide(rest, mesh.size(mesh_dim));
      for (int64_t i = 0; i < mesh.size(mesh_dim); ++i) {
        finer.push_back(std::min(full, rest));
        rest -= finer.back();
      }
    }
    chunks = finer;
  }
  return chunks;
}

// The tensor dim that `mesh_dim` cuts, and by how many chunks a step along it
// moves.
std::pair<int, int64_t> RoleOf(const ProcessMesh& mesh,
                               const DistAttr& dist_attr, int mesh_dim) {
  for (int dim = 0; dim < std::ssize(dist_attr.cuts); ++dim) {
    int64_t stride = mesh.Pieces(dist_attr.cuts[dim]);
    for (const int cut : dist_attr.cuts[dim]) {
      stride /= mesh.size(cut);
      if (cut == mesh_dim) return {dim, stride};
    }
  }
  return {-1, 0};
}

// Any step but PERMUTE, without its result and cost.
std::optional<ReshardStep> SimpleStep(const DistAttr& from,
                                      const DistAttr& to) {
  std::optional<int> shorter, longer;
  Cuts lost, gained;
  for (int dim = 0; dim < std::ssize(from.cuts); ++dim) {
    const Cuts a = from.cuts[dim], b = to.cuts[dim];
    if (a == b) continue;
    if (!shorter && a == Joined(b, a.From(b.size()))) {
      shorter = dim;
      lost = a.From(b.size());
    } else if (!longer && b == Joined(a, b.From(a.size()))) {
      longer = dim;
      gained = b.From(a.size());
    } else {
      return {};
    }
  }
  const auto step = [&](StepKind kind, Cuts mesh_dims) {
    return ReshardStep{.kind = kind,
                       .mesh_dims = mesh_dims,
                       .gathered_dim = shorter,
                       .scattered_dim = longer};
  };
  if (from.partials == to.partials) {
    if (shorter && !longer) return step(StepKind::kAllGather, lost);
    if (longer && !shorter) return step(StepKind::kSlice, gained);
    if (longer && lost == gained) return step(StepKind::kAllToAll, lost);
    return {};
  }
  if (shorter) return {};
  const MeshDimSet gone = from.partials.mesh_dims() - to.partials.mesh_dims();
  const MeshDimSet made = to.partials.mesh_dims() - from.partials.mesh_dims();
  if (Without(from.partials, gone) == to.partials) {
    if (!longer) return step(StepKind::kAllReduce, Listed(gone));
    if (gained.ToSet() == gone) return step(StepKind::kReduceScatter, gained);
  } else if (!longer && Without(to.partials, made) == from.partials) {
    return step(StepKind::kMakePartial, Listed(made));
  }
  return {};
}

}  // namespace

std::vector<DistAttr> AllPlacements(const ProcessMesh& mesh, int rank,
                                    ReduceSet kinds) {
  std::vector<DistAttr> all(1);
  all[0].cuts.resize(rank);
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    for (const DistAttr& base : std::vector(all)) {
      for (const Reduce kind : kinds) {
        if (!base.partials.CanMixWith(kind)) continue;
        all.emplace_back(base).partials.Add(mesh_dim, kind);
      }
      for (int dim = 0; dim < rank; ++dim) {
        const Cuts cuts = base.cuts[dim];
        for (int depth = 0; depth <= cuts.size(); ++depth) {
          all.emplace_back(base).cuts[dim] = Joined(
              Joined(cuts.Before(depth), Listed({mesh_dim})), cuts.From(depth));
        }
      }
    }
  }
  return all;
}

ExhaustiveReshard::ExhaustiveReshard(const ProcessMesh& mesh,
                                     const Cluster& cluster, const Shape& shape,
                                     DType dtype, ReduceSet kinds)
    : mesh_(mesh),
      cluster_(cluster),
      shape_(shape),
      dtype_(dtype),
      placements_(AllPlacements(mesh, shape.size(), kinds)) {
  for (const DistAttr& from : placements_) {
    std::vector<Edge>& edges = edges_.emplace_back();
    for (size_t to = 0; to < placements_.size(); ++to) {
      const std::optional<ReshardStep> step = Step(from, placements_[to]);
      if (step) edges.push_back({to, step->cost.seconds()});
    }
  }
}

std::optional<ReshardStep> ExhaustiveReshard::Permute(
    const DistAttr& from, const DistAttr& to) const {
  if (from.partials != to.partials || from == to) return {};
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    if (mesh_.Pieces(from.cuts[dim]) != mesh_.Pieces(to.cuts[dim]) ||
        Chunks(mesh_, shape_[dim], from.cuts[dim]) !=
            Chunks(mesh_, shape_[dim], to.cuts[dim])) {
      return {};
    }
  }
  ReshardStep step = {.kind = StepKind::kPermute};
  for (int mesh_dim = 0; mesh_dim < mesh_.rank(); ++mesh_dim) {
    if (RoleOf(mesh_, from, mesh_dim) != RoleOf(mesh_, to, mesh_dim)) {
      step.mesh_dims.push_back(mesh_dim);
    }
  }
  if (!step.mesh_dims.empty()) return step;
  // Neighbours of size 1 have swapped, and the step names them.
  MeshDimSet swapped;
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    for (int depth = 0; depth < from.cuts[dim].size(); ++depth) {
      const int mesh_dim = *from.cuts[dim].From(depth).begin();
      if (mesh_dim != *to.cuts[dim].From(depth).begin())
        swapped.insert(mesh_dim);
    }
  }
  step.mesh_dims = Listed(swapped);
  return step;
}

Cost ExhaustiveReshard::CostOf(const ReshardStep& step,
                               const DistAttr& from) const {
  const ShardBox first = LocateShard(mesh_, {shape_, from}, /*position=*/0);
  const auto held =
      static_cast<double>(ElementCount(first.shape) * ByteSize(dtype_));
  const auto n = static_cast<double>(mesh_.Pieces(step.mesh_dims));
  double bytes = held;
  switch (step.kind) {
    case StepKind::kAllGather:
      bytes = held * (n - 1);
      break;
    case StepKind::kReduceScatter:
    case StepKind::kAllToAll:
      bytes = held * (n - 1) / n;
      break;
    case StepKind::kAllReduce:
      bytes = 2 * held * (n - 1) / n;
      break;
    case StepKind::kPermute:
      break;
    case StepKind::kSlice:
    case StepKind::kMakePartial:
      return {};
  }
  if (n == 1) return {};
  if (cluster_.device() != nullptr) {  // cost_test.cc checks these prices.
    return cluster_.GroupOf(mesh_, step.mesh_dims.ToSet())
        .StepCost(step.kind, held);
  }
  double latency = 0;
  double bandwidth = std::numeric_limits<double>::infinity();
  for (const int mesh_dim : step.mesh_dims) {
    latency = std::max(latency, cluster_.link(mesh_dim).latency_seconds);
    bandwidth = std::min(bandwidth, cluster_.link(mesh_dim).bytes_per_second);
  }
  return {.communication_seconds = latency + bytes / bandwidth,
          .bytes_sent = bytes,
          .collectives = 1};
}

std::optional<ReshardStep> ExhaustiveReshard::Step(const DistAttr& from,
                                                   const DistAttr& to) const {
  std::optional<ReshardStep> step = SimpleStep(from, to);
  if (!step) step = Permute(from, to);
  if (step) {
    step->result = to;
    step->cost = CostOf(*step, from);
  }
  return step;
}

std::vector<ExhaustiveReshard::Length> ExhaustiveReshard::From(
    size_t source) const {
  const auto shorter = [](Length a, Length b) {
    constexpr double kRounding = 1e-13;
    if (a.seconds < b.seconds * (1 - kRounding)) return true;
    return a.seconds <= b.seconds * (1 + kRounding) && a.steps < b.steps;
  };
  const size_t count = placements_.size();
  std::vector<Length> best(count, {std::numeric_limits<double>::max() / 2, 0});
  std::vector<char> done(count);
  best[source] = {0, 0};
  for (size_t at = source; at != count;) {
    done[at] = true;
    for (const Edge& edge : edges_[at]) {
      const Length through = {best[at].seconds + edge.seconds,
                              best[at].steps + 1};
      if (shorter(through, best[edge.to])) best[edge.to] = through;
    }
    at = count;
    for (size_t i = 0; i < count; ++i) {
      if (!done[i] && (at == count || shorter(best[i], best[at]))) at = i;
    }
  }
  return best;
}

}  // namespace shardplan
