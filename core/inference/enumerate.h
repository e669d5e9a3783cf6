// Walks the strategies that a signature allows. docs/reference/strategies.md
// lists them.
#ifndef SHARDPLAN_CORE_INFERENCE_ENUMERATE_H_
#define SHARDPLAN_CORE_INFERENCE_ENUMERATE_H_

#include <functional>

#include "absl/functional/function_ref.h"
#include "core/inference/strategy.h"

namespace shardplan {

struct StrategyOptions {
  // The mesh dims that may cut a factor or keep a partial.
  MeshDimSet mesh_dims = MeshDimSet::Below(kMaxMeshRank.value);
  // The kinds that linear groups may keep.
  ReduceSet kept_kinds = kEveryKind;
  // If set, it is shown each unfinished strategy, and returns whether to visit
  // those that complete it. They only add mesh dims from `unused`, as kept
  // partials or as innermost cuts of factors from `first_open` on. But a
  // Routing's targets may also take the mesh dims of its rows.
  std::function<bool(const Strategy&, FactorId first_open, MeshDimSet unused)>
      explore;
};

// Shows `visit` each sound strategy once, avoided factors' cuts included, until
// it returns false. The order is fixed, and the first uses no mesh dim. Their
// number grows factorially with the mesh's rank, so count them. Returns whether
// the walk reached its end.
bool ForEachStrategy(const Signature& signature, const ProcessMesh& mesh,
                     const StrategyOptions& options,
                     absl::FunctionRef<bool(const Strategy&)> visit);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_ENUMERATE_H_
