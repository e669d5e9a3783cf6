#ifndef SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_
#define SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/placement/mesh.h"
#include "core/rules/signature.h"

namespace shardplan {

using FactorCuts = absl::InlinedVector<Cuts, 12>;  // By FactorId.

// A dim takes the cuts of its factors, major first.
inline Cuts CutsOf(const Signature& signature, const FactorCuts& cuts,
                   Dim dim) {
  const absl::Span<const FactorId> factors = signature.FactorsOf(dim);
  if (factors.size() == 1) return cuts[factors[0]];
  Cuts joined;
  for (const FactorId id : factors) joined.Append(cuts[id]);
  return joined;
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_FACTOR_CUTS_H_
