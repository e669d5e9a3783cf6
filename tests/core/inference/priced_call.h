#ifndef SHARDPLAN_TESTS_CORE_INFERENCE_PRICED_CALL_H_
#define SHARDPLAN_TESTS_CORE_INFERENCE_PRICED_CALL_H_

#include <string>
#include <utility>
#include <vector>

#include "core/inference/infer.h"
#include "core/rules/rule_book.h"
#include "tests/core/support/cases.h"

namespace shardplan {

// A call of a built-in op, in the notation of cases.h, on a cluster. It refers
// to the text that it was made from.
struct PricedCall {
  explicit PricedCall(absl::string_view text, ClusterSpec cluster = {})
      : call(ParseCall(text)),
        rule(*RuleBook(BuiltinRules()).Find(call.op).value()),
        pricing{Cluster::Create(call.mesh, std::move(cluster)).value(),
                MeshText(call.mesh.rank())} {}

  Signature signature() const {
    const OpQuery& query = call.query;
    return ApplyRule(rule, query.inputs, query.outputs, query.attrs).value();
  }
  absl::StatusOr<ExplainedAnswer> Choose(Policy policy) const {
    return InferPriced(rule, call.mesh, call.query, policy, /*explain=*/true,
                       pricing);
  }
  absl::StatusOr<StrategyList> List(int64_t limit = 0) const {
    return ListStrategies(rule, call.mesh, call.query, limit, pricing);
  }

  ParsedCall call;
  const Rule& rule;
  Pricing pricing;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_INFERENCE_PRICED_CALL_H_
