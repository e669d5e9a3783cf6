#include "core/inference/infer.h"

#include "core/base/errors.h"

namespace shardplan {

absl::StatusOr<Answer> Infer(const Rule& rule, const ProcessMesh& mesh,
                             const OpQuery& query) {
  const bool forward = query.direction == Direction::kForward;
  if (!forward && query.outputs.empty()) {
    return Invalid("outputs: got none, but REVERSE follows their placements");
  }
  const absl::StatusOr<Signature> signature =
      ApplyRule(rule, query.inputs, query.outputs, query.attrs);
  if (!signature.ok()) return signature.status();
  const Strategy strategy = Propagate(*signature, mesh, query.direction,
                                      forward ? query.inputs : query.outputs);
  return Place(*signature, strategy, query.inputs);
}

}  // namespace shardplan
