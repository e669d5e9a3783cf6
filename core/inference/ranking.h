// Finds an op's cheapest strategies by branch and bound. They rank by seconds,
// then by the steps of their reshards; of those still tied the favourite comes
// first, and the rest in ForEachStrategy's order.
#ifndef SHARDPLAN_CORE_INFERENCE_RANKING_H_
#define SHARDPLAN_CORE_INFERENCE_RANKING_H_

#include <cstddef>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/inference/input_reshards.h"
#include "core/inference/strategy.h"

namespace shardplan {

// What all rankings of one call share. Its sizes pass CheckPriceable.
struct RankedOp {
  const Signature& signature;
  const ProcessMesh& mesh;
  const Cluster& cluster;
  WorkMeter& meter;
};

// The `count` first strategies, counting the `reshards` of the `given` inputs.
// The `favourite` is a sound one, and the cheaper it is, the shorter the
// search.
absl::StatusOr<std::vector<Strategy>> RankForward(
    const RankedOp& op, absl::Span<const TensorSpec> given,
    InputReshards& reshards, const Strategy& favourite, size_t count);

// The `count` first of those that produce the `wanted` outputs, by their
// kernels alone. An output that is absent or not listed may be placed anyhow.
absl::StatusOr<std::vector<Strategy>> RankReverse(
    const RankedOp& op, absl::Span<const TensorSpec> wanted, size_t count);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_RANKING_H_
