// The conditions that make a strategy sound. Propagation and enumeration both
// build theirs by these.
#ifndef SHARDPLAN_CORE_INFERENCE_LEGALITY_H_
#define SHARDPLAN_CORE_INFERENCE_LEGALITY_H_

#include <optional>

#include "core/inference/strategy.h"

namespace shardplan {

// Whether `cuts` and then `mesh_dim` make equal chunks of `factor`, as those of
// an even factor must.
inline bool StillDivides(const ProcessMesh& mesh, const Factor& factor,
                         Cuts cuts, int mesh_dim) {
  return Divides(mesh.Pieces(cuts) * mesh.size(mesh_dim), factor.size);
}

// Whether `cuts` and then `mesh_dim` leave some process none of `size` indices.
bool LeavesEmptyShard(const ProcessMesh& mesh, int64_t size, Cuts cuts,
                      int mesh_dim);

// Whether the op can run on the chunks that they make of `factor`.
inline bool CanCutAgain(const ProcessMesh& mesh, const Factor& factor,
                        Cuts cuts, int mesh_dim) {
  if (!factor.even && !factor.nonempty) return true;
  return StillDivides(mesh, factor, cuts, mesh_dim) ||
         (!factor.even && !LeavesEmptyShard(mesh, factor.size, cuts, mesh_dim));
}

inline bool IsFullyCut(const ProcessMesh& mesh, const Factor& factor,
                       Cuts cuts) {
  return mesh.Pieces(cuts) == factor.size;
}

// The mesh dims that may cut factor `id` too, although they cut another.
inline MeshDimSet SharableDims(const Signature& signature,
                               const FactorCuts& cuts, FactorId id) {
  const std::optional<Routing>& routing = signature.routing;
  if (!routing || (id != routing->rows && id != routing->targets)) return {};
  const FactorId other = id == routing->rows ? routing->targets : routing->rows;
  return cuts[other].ToSet() - cuts[id].ToSet();
}

// Cutting a factor behind one that is not fully cut would need a strided
// placement. Calls `found(factor, blocker)` for each such cut factor.
template <typename Found>
void FindStridedCuts(const Signature& signature, const ProcessMesh& mesh,
                     const FactorCuts& cuts, Found found) {
  constexpr FactorId kNone = -1;
  for (size_t dim = 0; dim < signature.dims.size(); ++dim) {
    const auto factors = signature.FactorsOf(static_cast<Dim>(dim));
    if (factors.size() < 2) continue;
    FactorId blocker = kNone;
    for (const FactorId id : factors) {
      if (blocker != kNone) {
        if (!cuts[id].empty()) found(id, blocker);
      } else if (!IsFullyCut(mesh, signature.factors[id], cuts[id])) {
        blocker = id;
      }
    }
  }
}

// What cutting `factor` may leave pending in some output. A strategy's kinds
// may all meet on one output, so they must be able to mix.
inline Reduce PendingKind(const Signature& signature, const Factor& factor) {
  return signature.is_gradient ? Reduce::kSum : factor.reduce;
}

// The kinds that the present members of linear `group` can hold, and the
// outputs inherit.
ReduceSet KeepableKinds(const Signature& signature, int group);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_LEGALITY_H_
