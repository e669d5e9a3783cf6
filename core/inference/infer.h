#ifndef SHARDPLAN_CORE_INFERENCE_INFER_H_
#define SHARDPLAN_CORE_INFERENCE_INFER_H_

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "core/inference/propagate.h"
#include "core/inference/strategy.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/attrs.h"
#include "core/rules/rule.h"

namespace shardplan {

// One call of an op, with its operands placed as they are now.
struct OpQuery {
  TensorSpecs inputs;
  TensorSpecs outputs;  // As far as the caller knows them.
  absl::InlinedVector<Attr, 6> attrs;
  Direction direction = Direction::kForward;
};

// A sound placement of the op's operands that follows the given ones. Fails
// with INVALID_ARGUMENT if the query does not fit the rule.
absl::StatusOr<Answer> Infer(const Rule& rule, const ProcessMesh& mesh,
                             const OpQuery& query);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_INFER_H_
