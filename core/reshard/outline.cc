#include "core/reshard/outline.h"

#include <algorithm>
#include <cstdint>
#include <limits>

namespace shardplan {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Calls `visit` with each subset of `set`, from the whole down to the empty.
template <typename Visit>
void ForEachSubset(MeshDimSet set, Visit visit) {
  for (unsigned bits = set.bits();; bits = (bits - 1) & set.bits()) {
    visit(MeshDimSet::FromBits(bits));
    if (bits == 0) return;
  }
}

MeshDimSet Differing(MeshDimSet a, MeshDimSet b) { return (a - b) | (b - a); }

}  // namespace

class OutlineDistances::Builder {
 public:
  Builder(const StepGraph& graph, const DistAttr& target,
          OutlineDistances& table)
      : graph_(graph),
        target_(target),
        table_(table),
        all_(graph.mesh_dims()),
        bytes_(table.distances_.size(), kInfinity) {
    for (const Cuts cuts : target.cuts) {
      if (!cuts.empty()) stacks_.push_back(cuts);
      wanted_cuts_ |= cuts.ToSet();
    }
  }

  void Run(WorkMeter& meter) && {
    ForEachSubset(wanted_cuts_, [&](MeshDimSet settled) { Weigh(settled); });
    ForEachSubset(all_, [&](MeshDimSet cutting) {
      ForEachSubset(all_ - cutting, [&](MeshDimSet partial) {
        ForEachSubset(
            (cutting & wanted_cuts_) | (partial & target_.partials.mesh_dims()),
            [&](MeshDimSet settled) {
              Leave({cutting, partial, settled});
            });
      });
    });
    const MeshDimSet partial = target_.partials.mesh_dims();
    std::vector<Distance>& distances = table_.distances_;
    distances[table_.IndexOf({wanted_cuts_, partial, wanted_cuts_ | partial})] =
        {};
    meter.Add(std::ssize(edges_));
    // Bellman-Ford, in passes of alternate direction.
    for (bool changed = true; changed;) {
      changed = false;
      for (const Edge& edge : edges_) {
        const Distance through = distances[edge.to] + Distance{edge.seconds, 1};
        if (!IsShorter(through, distances[edge.from])) continue;
        distances[edge.from] = through;
        changed = true;
      }
      std::reverse(edges_.begin(), edges_.end());
    }
  }

 private:
  struct Edge {
    uint32_t from;
    uint32_t to;
    double seconds;
  };

  int64_t Pieces(MeshDimSet mesh_dims) const {
    return static_cast<int64_t>(graph_.group(mesh_dims).processes);
  }

  // The least that the first process holds. Infinite if no placement has this
  // outline.
  double& Bytes(MeshDimSet cutting, MeshDimSet settled) {
    return bytes_[table_.IndexOf({cutting, {}, settled & cutting})];
  }

  // Fills in Bytes for the outlines with these settled cuts.
  void Weigh(MeshDimSet settled) {
    const MeshDimSet others = all_ - settled;
    Bytes(settled, settled) = ByteSize(graph_.dtype());
    MeshDimSet gaps;  // Loose cuts must stand in for these.
    for (size_t dim = 0; dim < target_.cuts.size(); ++dim) {
      MeshDimSet outer;
      for (const int mesh_dim : target_.cuts[dim]) {
        if (settled.contains(mesh_dim)) gaps |= outer - settled;
        outer.insert(mesh_dim);
      }
      ForEachSubset(others, [&](MeshDimSet loose) {
        double least = kInfinity;
        ForEachSubset(loose, [&](MeshDimSet here) {
          const double before = Bytes(settled | (loose - here), settled);
          if (before == kInfinity) return;
          const int64_t size =
              CeilDivide(graph_.shape()[dim], Pieces(here | (outer & settled)));
          least = std::min(least, before * static_cast<double>(size));
        });
        Bytes(settled | loose, settled) = least;
      });
    }
    ForEachSubset(others, [&](MeshDimSet loose) {
      if (Divides(Pieces(gaps), Pieces(loose))) return;
      Bytes(settled | loose, settled) = kInfinity;
    });
  }

  // The cuts of `stack` inside the innermost of `mesh_dims`.
  static MeshDimSet Inside(Cuts stack, MeshDimSet mesh_dims) {
    MeshDimSet inside;
    for (const int mesh_dim : stack) {
      inside.insert(mesh_dim);
      if (mesh_dims.contains(mesh_dim)) inside = {};
    }
    return inside;
  }

  // Whether `mesh_dims` can be the innermost cuts of one tensor dim.
  bool CanBeInnermost(const Outline& at, MeshDimSet mesh_dims) const {
    const MeshDimSet settled = mesh_dims & at.settled;
    return settled.empty() ||
           std::any_of(stacks_.begin(), stacks_.end(), [&](Cuts stack) {
             return (settled - Inside(stack, at.settled - settled)).empty();
           });
  }

  // Adds the steps from `at`.
  void Leave(const Outline& at) {
    const double bytes = Bytes(at.cutting, at.settled);
    if (bytes == kInfinity) return;
    from_ = table_.IndexOf(at);
    const auto seconds = [&](StepKind kind, MeshDimSet mesh_dims) {
      return graph_.group(mesh_dims).StepCost(kind, bytes).seconds();
    };
    const auto freeing = [&at](MeshDimSet mesh_dims) {
      return Outline{at.cutting - mesh_dims, at.partial - mesh_dims,
                     at.settled - mesh_dims};
    };
    ForEachSubset(all_ - at.cutting - at.partial, [&](MeshDimSet copying) {
      AddCuts(at, copying, 0);
      ForEachSubset(copying & target_.partials.mesh_dims(), [&](MeshDimSet s) {
        Add({at.cutting, at.partial | copying, at.settled | s}, 0);
      });
    });
    ForEachSubset(at.partial, [&](MeshDimSet reduced) {
      Add(freeing(reduced), seconds(StepKind::kAllReduce, reduced));
      AddCuts(freeing(reduced), reduced,
              seconds(StepKind::kReduceScatter, reduced));
    });
    ForEachSubset(at.cutting, [&](MeshDimSet inner) {
      if (!CanBeInnermost(at, inner)) return;
      Add(freeing(inner), seconds(StepKind::kAllGather, inner));
      AddCuts(freeing(inner), inner, seconds(StepKind::kAllToAll, inner));
    });
    ForEachSubset(all_ - at.partial, [&](MeshDimSet cutting) {
      if (Pieces(cutting) != Pieces(at.cutting)) return;
      ForEachSubset(cutting & wanted_cuts_, [&](MeshDimSet settled) {
        settled |= at.settled & at.partial;
        Add({cutting, at.partial, settled},
            seconds(StepKind::kPermute, Differing(cutting, at.cutting) |
                                            Differing(settled, at.settled)));
      });
    });
  }

  // Adds the steps that end by giving `mesh_dims` to one tensor dim of `at`.
  void AddCuts(const Outline& at, MeshDimSet mesh_dims, double seconds) {
    const MeshDimSet cutting = at.cutting | mesh_dims;
    Add({cutting, at.partial, at.settled}, seconds);
    for (const Cuts stack : stacks_) {
      ForEachSubset(Inside(stack, at.settled) & mesh_dims, [&](MeshDimSet s) {
        if (!s.empty()) Add({cutting, at.partial, at.settled | s}, seconds);
      });
    }
  }

  void Add(const Outline& to, double seconds) {
    const uint32_t index = table_.IndexOf(to);
    if (index == from_ || Bytes(to.cutting, to.settled) == kInfinity) return;
    edges_.push_back({from_, index, seconds});
  }

  const StepGraph& graph_;
  const DistAttr& target_;
  OutlineDistances& table_;
  const MeshDimSet all_;
  MeshDimSet wanted_cuts_;
  absl::InlinedVector<Cuts, kMaxMeshDims> stacks_;  // The target's, if any.
  std::vector<double> bytes_;
  std::vector<Edge> edges_;
  uint32_t from_ = 0;  // The outline that is being left.
};

OutlineDistances::OutlineDistances(const StepGraph& graph,
                                   const DistAttr& target, WorkMeter& meter)
    : spread_(graph.mesh_dims().bits() + 1) {
  size_t digit = 1;
  for (const int mesh_dim : graph.mesh_dims()) {
    ForEachSubset(graph.mesh_dims(), [&](MeshDimSet set) {
      if (set.contains(mesh_dim)) spread_[set.bits()] += digit;
    });
    digit *= 4;
  }
  distances_.assign(digit, {kInfinity, 0});
  Builder(graph, target, *this).Run(meter);
}

}  // namespace shardplan
