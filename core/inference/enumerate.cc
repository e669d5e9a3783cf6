#include "core/inference/enumerate.h"

#include <algorithm>

#include "core/inference/legality.h"

namespace shardplan {
namespace {

// Grows one strategy a mesh dim at a time: cuts by ascending factor, then kept
// partials by ascending mesh dim. So there is one way to reach each.
class Enumerator {
 public:
  Enumerator(const Signature& signature, const ProcessMesh& mesh,
             const StrategyOptions& options,
             absl::FunctionRef<bool(const Strategy&)> visit)
      : signature_(signature),
        mesh_(mesh),
        options_(options),
        visit_(visit),
        factor_count_(static_cast<FactorId>(signature.factors.size())) {
    strategy_.cuts.resize(factor_count_);
    for (FactorId id = 0; id < factor_count_; ++id) {
      if (signature.factors[id].role != Factor::Role::kWhole) {
        cuttable_.push_back(id);
      }
    }
    for (int group = 0; group < std::ssize(signature.linear_kinds); ++group) {
      keepable_.push_back(KeepableKinds(signature, group) & options.kept_kinds);
    }
  }

  bool Run() {
    return AddCuts(/*first=*/0,
                   options_.mesh_dims & MeshDimSet::Below(mesh_.rank()),
                   Partials());
  }

 private:
  bool IsWanted(FactorId first_open, MeshDimSet unused) const {
    return !options_.explore || options_.explore(strategy_, first_open, unused);
  }

  // Visits the strategy and all that add to it, cutting only factors from
  // cuttable_[first] on. `pending` is what its cuts leave.
  bool AddCuts(size_t first, MeshDimSet unused, const Partials& pending) {
    if (!IsWanted(first == 0 ? 0 : cuttable_[first], unused)) return true;
    // Strided cuts wait for this factor to be fully cut, so it cannot be
    // passed over.
    FactorId awaited = factor_count_;
    FindStridedCuts(signature_, mesh_, strategy_.cuts,
                    [&](FactorId, FactorId blocker) {
                      awaited = std::min(awaited, blocker);
                    });
    if (awaited == factor_count_) {
      if (!AddKept(unused, pending)) return false;
    } else if (signature_.factors[awaited].role == Factor::Role::kWhole) {
      return true;
    }
    for (size_t i = first; i < cuttable_.size() && cuttable_[i] <= awaited;
         ++i) {
      if (!CutFactor(i, unused, pending)) return false;
    }
    return true;
  }

  bool CutFactor(size_t index, MeshDimSet unused, const Partials& pending) {
    const Factor& factor = signature_.factors[cuttable_[index]];
    const Reduce kind = PendingKind(signature_, factor);
    if (kind != Reduce::kNone && !pending.CanMixWith(kind)) return true;
    Cuts& cuts = strategy_.cuts[cuttable_[index]];
    const Cuts outer = cuts;
    const MeshDimSet usable =
        unused | SharableDims(signature_, strategy_.cuts, cuttable_[index]);
    for (const int mesh_dim : usable) {
      if (!CanCutAgain(mesh_, factor, outer, mesh_dim)) continue;
      Partials more = pending;
      more.Add(mesh_dim, kind);
      cuts.push_back(mesh_dim);
      if (!AddCuts(index, unused - MeshDimSet{mesh_dim}, more)) return false;
      cuts = outer;
    }
    return true;
  }

  // Visits the strategy and all that add only kept partials to it.
  bool AddKept(MeshDimSet unused, const Partials& pending) {
    if (!visit_(strategy_)) return false;
    for (const int mesh_dim : unused) {
      const MeshDimSet later = unused - MeshDimSet::Below(mesh_dim + 1);
      for (int group = 0; group < std::ssize(keepable_); ++group) {
        for (const Reduce kind : keepable_[group]) {
          if (!pending.CanMixWith(kind)) continue;
          Partials more = pending;
          more.Add(mesh_dim, kind);
          strategy_.kept.push_back({mesh_dim, group, kind});
          if (IsWanted(factor_count_, later) && !AddKept(later, more)) {
            return false;
          }
          strategy_.kept.pop_back();
        }
      }
    }
    return true;
  }

  const Signature& signature_;
  const ProcessMesh& mesh_;
  const StrategyOptions& options_;
  absl::FunctionRef<bool(const Strategy&)> visit_;
  const FactorId factor_count_;
  absl::InlinedVector<FactorId, 12> cuttable_;
  absl::InlinedVector<ReduceSet, 4> keepable_;  // By linear group.
  Strategy strategy_;
};

}  // namespace

bool ForEachStrategy(const Signature& signature, const ProcessMesh& mesh,
                     const StrategyOptions& options,
                     absl::FunctionRef<bool(const Strategy&)> visit) {
  return Enumerator(signature, mesh, options, visit).Run();
}

}  // namespace shardplan
