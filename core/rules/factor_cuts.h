#ifndef SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_
#define SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/placement/mesh.h"
#include "core/rules/signature.h"

namespace shardplan {

using FactorCuts = absl::InlinedVector<Cuts, 12>;  // By FactorId.

// The mesh dims that cut both factors of the signature's routing.
inline MeshDimSet RoutedAlong(const Signature& signature,
                              const FactorCuts& cuts) {
  if (!signature.routing) return {};
  return cuts[signature.routing->rows].ToSet() &
         cuts[signature.routing->targets].ToSet();
}

// The mesh dims whose cuts make the kernel owe `kind`, unless that is seeds.
inline MeshDimSet OwedAlong(const Signature& signature, const FactorCuts& cuts,
                            ObligationKind kind) {
  if (kind == ObligationKind::kRouteTokens) return RoutedAlong(signature, cuts);
  MeshDimSet mesh_dims;
  for (size_t id = 0; id < cuts.size(); ++id) {
    if (signature.factors[id].owes.contains(kind)) {
      mesh_dims |= cuts[id].ToSet();
    }
  }
  return mesh_dims;
}

// A dim takes the cuts of its factors, major first.
inline Cuts CutsOf(const Signature& signature, const FactorCuts& cuts,
                   Dim dim) {
  if (signature.routing && dim == signature.routing->arrived) [[unlikely]] {
    const MeshDimSet routed = RoutedAlong(signature, cuts);
    Cuts left;
    for (const int mesh_dim : cuts[signature.routing->rows]) {
      if (!routed.contains(mesh_dim)) left.push_back(mesh_dim);
    }
    return left;
  }
  const absl::Span<const FactorId> factors = signature.FactorsOf(dim);
  if (factors.size() == 1) return cuts[factors[0]];
  Cuts joined;
  for (const FactorId id : factors) joined.Append(cuts[id]);
  return joined;
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_
