#ifndef SHARDPLAN_CORE_INFERENCE_INFER_H_
#define SHARDPLAN_CORE_INFERENCE_INFER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/inference/price.h"
#include "core/inference/propagate.h"
#include "core/inference/strategy.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"
#include "core/placement/text.h"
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

// The functions below also fail with INVALID_ARGUMENT if a size is unknown, and
// with RESOURCE_EXHAUSTED past kMaxStrategyWork. They price a shape-only input
// like any other. In REVERSE, ranking considers only the strategies that
// produce the given outputs, and fails with FAILED_PRECONDITION if none does.

enum class Policy { kPropagate, kCheapest };

// What pricing needs beyond the query.
struct Pricing {
  Cluster cluster;
  PlacementText text;  // For explanations and errors.
  Stop stop;
};

struct ExplainedAnswer {
  PricedAnswer priced;
  std::string explanation;  // Lines of text, if asked for.
};

// Infer's answer, or the first that ListStrategies would give, with its price.
absl::StatusOr<ExplainedAnswer> InferPriced(const Rule& rule,
                                            const ProcessMesh& mesh,
                                            const OpQuery& query, Policy policy,
                                            bool explain,
                                            const Pricing& pricing);

struct StrategyList {
  std::vector<PricedAnswer> strategies;  // Cheapest first.
  bool truncated = false;                // Whether there are more.
};

// The `limit` cheapest strategies, within kMaxStrategies and
// kMaxListedOperands. A limit of 0 asks for as many as those allow, and a
// negative one is an error about "limit".
absl::StatusOr<StrategyList> ListStrategies(const Rule& rule,
                                            const ProcessMesh& mesh,
                                            const OpQuery& query, int64_t limit,
                                            const Pricing& pricing);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_INFER_H_
