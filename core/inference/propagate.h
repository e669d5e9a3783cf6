// Picks the strategy that follows the given placements, with Paddle's
// tie-breaks. docs/reference/strategies.md states the laws.
#ifndef SHARDPLAN_CORE_INFERENCE_PROPAGATE_H_
#define SHARDPLAN_CORE_INFERENCE_PROPAGATE_H_

#include "absl/types/span.h"
#include "core/inference/strategy.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/signature.h"

namespace shardplan {

enum class Direction { kForward, kReverse };

// `leaders` are the given inputs, or in reverse the given outputs. Their shapes
// fit the signature.
Strategy Propagate(const Signature& signature, const ProcessMesh& mesh,
                   Direction direction, absl::Span<const TensorSpec> leaders);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_PROPAGATE_H_
