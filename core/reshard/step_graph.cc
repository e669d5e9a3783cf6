#include "core/reshard/step_graph.h"

#include <algorithm>

#include "core/placement/local.h"

namespace shardplan {
namespace {

// Where chunk `index` of the `pieces` that `cuts` make of `size` starts.
int64_t ChunkOffset(const ProcessMesh& mesh, int64_t size, Cuts cuts,
                    int64_t pieces, int64_t index) {
  int64_t offset = 0;
  for (const int mesh_dim : cuts) {
    pieces /= mesh.size(mesh_dim);
    const int64_t chunk = CeilDivide(size, mesh.size(mesh_dim));
    const int64_t start = std::min(size, chunk * (index / pieces));
    index %= pieces;
    offset += start;
    size = std::min(chunk, size - start);
  }
  return offset;
}

// `cuts` with each mesh dim replaced by the first of its size. Those of size 1
// change no chunk, and are left out.
Cuts BySize(const ProcessMesh& mesh, Cuts cuts) {
  Cuts alike;
  for (const int mesh_dim : cuts) {
    if (mesh.size(mesh_dim) == 1) continue;
    int first = 0;
    while (mesh.size(first) != mesh.size(mesh_dim)) ++first;
    alike.push_back(first);
  }
  return alike;
}

}  // namespace

void PathEnds::AddSource(const DistAttr& source) {
  for (int dim = 0; dim < std::ssize(source.cuts); ++dim) {
    if (!source.cuts[dim].empty()) cut_dims.insert(dim);
    mesh_dims |= source.cuts[dim].ToSet();
  }
  mesh_dims |= source.partials.mesh_dims();
}

void PathEnds::AddTarget(const DistAttr& target) {
  AddSource(target);
  for (const int mesh_dim : target.partials.mesh_dims()) {
    target_kinds[mesh_dim].insert(target.partials[mesh_dim]);
  }
}

// Finds the steps from one placement.
class StepGraph::Expansion {
 public:
  Expansion(StepGraph& graph, PackedPlacement from, Wanted wanted,
            WorkMeter& meter, Visit visit)
      : graph_(graph),
        mesh_(graph.mesh_),
        from_(from),
        placed_(graph.Unpack(from)),
        local_bytes_(LocalBytes(mesh_, graph.shape_, graph.dtype_, placed_)),
        wanted_(wanted),
        meter_(meter),
        visit_(visit) {}

  absl::Status Run() && {
    const MeshDimSet partial = placed_.partials.mesh_dims();
    for (int dim = 0; dim < rank(); ++dim) {
      const Cuts cuts = placed_.cuts[dim];
      int64_t pieces = 1;
      for (const int mesh_dim : cuts) {
        cutting_.insert(mesh_dim);
        outer_pieces_[mesh_dim] = pieces;
        pieces *= mesh_.size(mesh_dim);
      }
      const int twin = graph_.twins_[dim];
      if (!cuts.empty() || twin < 0 || !placed_.cuts[twin].empty()) {
        open_dims_.insert(dim);
      }
    }
    const MeshDimSet copying = graph_.mesh_dims_ - cutting_ - partial;

    AllReduce(from_, {}, partial);
    for (const int dim : open_dims_) {
      const int depth = placed_.cuts[dim].size();
      Scatter(StepKind::kSlice, from_, MeshRole::Cut(dim, depth), {}, copying);
      Scatter(StepKind::kReduceScatter, from_, MeshRole::Cut(dim, depth), {},
              partial);
      for (int kept = 0; kept < depth; ++kept) {
        RemoveCuts(dim, placed_.cuts[dim].From(kept));
      }
    }
    MakePartial(from_, placed_.partials, copying);
    PermuteFrom(0, from_, cutting_ | copying, {});
    return std::move(status_);
  }

 private:
  int rank() const { return static_cast<int>(placed_.cuts.size()); }

  // Counts a try, and returns whether to go on.
  bool Tick() {
    meter_.Add(wanted_.work_per_try);
    if (status_.ok()) status_.Update(meter_.Check());
    return status_.ok();
  }

  double Seconds(StepKind kind, MeshDimSet mesh_dims) const {
    return graph_.group(mesh_dims)
        .StepCost(kind, local_bytes_)
        .communication_seconds;
  }

  bool Emit(PackedPlacement to, StepKind kind, MeshDimSet mesh_dims) {
    visit_(to, kind, mesh_dims, Seconds(kind, mesh_dims));
    return Tick();
  }

  // Each of these emits the steps that add mesh dims from `rest` to the
  // unfinished step that has reached `at` over the mesh dims `taken`.

  void AllReduce(PackedPlacement at, MeshDimSet taken, MeshDimSet rest) {
    for (const int mesh_dim : MeshDimSet(rest)) {
      const PackedPlacement to = at.With(mesh_dim, MeshRole());
      const MeshDimSet one = {mesh_dim};
      rest = rest - one;
      if (!Emit(to, StepKind::kAllReduce, taken | one)) return;
      AllReduce(to, taken | one, rest);
    }
  }

  void Scatter(StepKind kind, PackedPlacement at, MeshRole next,
               MeshDimSet taken, MeshDimSet rest) {
    for (const int mesh_dim : rest) {
      const PackedPlacement to = at.With(mesh_dim, next);
      const MeshDimSet one = {mesh_dim};
      if (!Emit(to, kind, taken | one)) return;
      if (kind == StepKind::kSlice && !wanted_.wide_local_steps) continue;
      Scatter(kind, to, MeshRole::Cut(next.dim(), next.depth() + 1),
              taken | one, rest - one);
    }
  }

  void MakePartial(PackedPlacement at, const Partials& pending,
                   MeshDimSet rest) {
    for (const int mesh_dim : MeshDimSet(rest)) {
      rest = rest - MeshDimSet{mesh_dim};
      ReduceSet kinds;
      for (const Reduce kind : graph_.ends_.target_kinds[mesh_dim]) {
        if (pending.CanMixWith(kind)) kinds.insert(kind);
      }
      // A partial that no target has can still pay, by joining two
      // REDUCE_SCATTERs and the SLICE between them into one collective.
      if (kinds.empty() && !placed_.partials.empty()) {
        kinds.insert(placed_.partials[*placed_.partials.mesh_dims().begin()]);
      }
      for (const Reduce kind : kinds) {
        const PackedPlacement to = at.With(mesh_dim, MeshRole::Partial(kind));
        if (!Emit(to, StepKind::kMakePartial, {})) return;
        if (!wanted_.wide_local_steps) continue;
        Partials more = pending;
        more.Add(mesh_dim, kind);
        MakePartial(to, more, rest);
      }
    }
  }

  // Gathers the `inner` cuts of `dim`, or moves them to another dim.
  void RemoveCuts(int dim, Cuts inner) {
    const MeshDimSet mesh_dims = inner.ToSet();
    PackedPlacement to = from_;
    for (const int mesh_dim : inner) to = to.With(mesh_dim, MeshRole());
    Emit(to, StepKind::kAllGather, mesh_dims);
    for (const int other : open_dims_) {
      if (other == dim) continue;
      int depth = placed_.cuts[other].size();
      for (const int mesh_dim : inner) {
        to = to.With(mesh_dim, MeshRole::Cut(other, depth++));
      }
      Emit(to, StepKind::kAllToAll, mesh_dims);
    }
  }

  // Cuts the dims from `dim` on anew, with mesh dims from `rest`. Those in
  // `changed` already have another role.
  void PermuteFrom(int dim, PackedPlacement at, MeshDimSet rest,
                   MeshDimSet changed) {
    while (dim < rank() && placed_.cuts[dim].empty() &&
           !(graph_.has_unit_dims_ && graph_.ends_.cut_dims.contains(dim))) {
      ++dim;
    }
    if (dim < rank()) {
      Recut(dim, Cuts(), 1, mesh_.Pieces(placed_.cuts[dim]), at, rest, changed);
      return;
    }
    for (const int mesh_dim : rest& cutting_)
      at = at.With(mesh_dim, MeshRole());
    if (at != from_) Emit(at, StepKind::kPermute, changed | (rest & cutting_));
  }

  // Continues `cuts`, which make `pieces` of `dim`, until they make `needed`.
  void Recut(int dim, Cuts cuts, int64_t pieces, int64_t needed,
             PackedPlacement at, MeshDimSet rest, MeshDimSet changed) {
    const double saved =
        Seconds(StepKind::kPermute, changed | wanted_.rival_dims) -
        Seconds(StepKind::kPermute, changed);
    if (saved <= wanted_.rival_lead) return;
    if (pieces == needed) {
      if (graph_.MakeEqualChunks(graph_.shape_[dim], placed_.cuts[dim], cuts,
                                 [this] { return Tick(); })) {
        PermuteFrom(dim + 1, at, rest, changed);
      }
      if (!graph_.has_unit_dims_) return;
    }
    if (!Tick()) return;
    for (const int mesh_dim : rest) {
      const int64_t more_pieces = pieces * mesh_.size(mesh_dim);
      if (more_pieces > needed || needed % more_pieces != 0) continue;
      const MeshDimSet one = {mesh_dim};
      const bool stays =
          from_[mesh_dim].dim() == dim && outer_pieces_[mesh_dim] == pieces;
      Cuts more = cuts;
      more.push_back(mesh_dim);
      Recut(dim, more, more_pieces, needed,
            at.With(mesh_dim, MeshRole::Cut(dim, cuts.size())), rest - one,
            stays ? changed : changed | one);
    }
  }

  StepGraph& graph_;
  const ProcessMesh& mesh_;
  const PackedPlacement from_;
  const DistAttr placed_;
  const double local_bytes_;
  const Wanted wanted_;
  WorkMeter& meter_;
  Visit visit_;
  MeshDimSet cutting_;
  // By cutting mesh dim: the pieces that the cuts outside it make.
  std::array<int64_t, kMaxMeshRank.value> outer_pieces_;
  SmallSet<int, uint64_t> open_dims_;  // Those worth giving cuts to.
  absl::Status status_;
};

StepGraph::StepGraph(const ProcessMesh& mesh, const Cluster& cluster,
                     ShapeView shape, DType dtype, const PathEnds& ends)
    : mesh_(mesh),
      cluster_(cluster),
      shape_(shape.begin(), shape.end()),
      dtype_(dtype),
      ends_(ends),
      twins_(shape.size(), -1) {
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    if (mesh.size(mesh_dim) > 1) mesh_dims_.insert(mesh_dim);
  }
  if ((mesh_dims_ | ends.mesh_dims).size() <= kMaxRankWithUnitDims) {
    has_unit_dims_ = !(ends.mesh_dims - mesh_dims_).empty();
    mesh_dims_ |= ends.mesh_dims;
  }
  for (int bits = 0; bits <= mesh_dims_.bits(); ++bits) {
    groups_.push_back(cluster.GroupOf(mesh, MeshDimSet::FromBits(bits)));
  }
  const int64_t processes = mesh.process_count();
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    for (int other = 0; other < dim && !ends.cut_dims.contains(dim); ++other) {
      if (ends.cut_dims.contains(other)) continue;
      if (shape[dim] == shape[other] || (Divides(processes, shape[dim]) &&
                                         Divides(processes, shape[other]))) {
        twins_[dim] = other;
      }
    }
  }
}

PackedPlacement StepGraph::Pack(const DistAttr& dist_attr) const {
  PackedPlacement packed;
  for (int dim = 0; dim < std::ssize(dist_attr.cuts); ++dim) {
    int depth = 0;
    for (const int mesh_dim : dist_attr.cuts[dim]) {
      if (!mesh_dims_.contains(mesh_dim)) continue;
      packed = packed.With(mesh_dim, MeshRole::Cut(dim, depth++));
    }
  }
  for (const int mesh_dim : dist_attr.partials.mesh_dims() & mesh_dims_) {
    packed =
        packed.With(mesh_dim, MeshRole::Partial(dist_attr.partials[mesh_dim]));
  }
  return packed;
}

DistAttr StepGraph::Unpack(PackedPlacement placement) const {
  DistAttr dist_attr;
  dist_attr.cuts.resize(shape_.size());
  MeshDimSet rest = mesh_dims_;
  for (int depth = 0; !rest.empty(); ++depth) {
    for (const int mesh_dim : MeshDimSet(rest)) {
      const MeshRole role = placement[mesh_dim];
      if (!role.is_cut()) {
        dist_attr.partials.Add(mesh_dim, role.partial());
      } else if (role.depth() == depth) {
        dist_attr.cuts[role.dim()].push_back(mesh_dim);
      } else {
        continue;
      }
      rest = rest - MeshDimSet{mesh_dim};
    }
  }
  return dist_attr;
}

absl::Status StepGraph::ForEachStep(PackedPlacement from, Wanted wanted,
                                    WorkMeter& meter, Visit visit) {
  return Expansion(*this, from, wanted, meter, visit).Run();
}

bool StepGraph::MakeEqualChunks(int64_t size, Cuts a, Cuts b,
                                absl::FunctionRef<bool()> tick) {
  const int64_t pieces = mesh_.Pieces(a);
  if (a == b || Divides(pieces, size)) return true;
  a = BySize(mesh_, a);
  b = BySize(mesh_, b);
  if (a == b) return true;
  const std::tuple key(size, std::min(a, b), std::max(a, b));
  if (const auto known = equal_chunks_.find(key);
      known != equal_chunks_.end()) {
    return known->second;
  }
  bool equal = true;
  // Lists that differ mostly do so near one end, so this works inwards.
  for (int64_t i = 1; equal && i < pieces; ++i) {
    const int64_t index = i % 2 == 0 ? i / 2 : pieces - 1 - i / 2;
    if (!tick()) return false;
    equal = ChunkOffset(mesh_, size, a, pieces, index) ==
            ChunkOffset(mesh_, size, b, pieces, index);
  }
  return equal_chunks_[key] = equal;
}

}  // namespace shardplan
