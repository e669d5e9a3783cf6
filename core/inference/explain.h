#ifndef SHARDPLAN_CORE_INFERENCE_EXPLAIN_H_
#define SHARDPLAN_CORE_INFERENCE_EXPLAIN_H_

#include <string>

#include "core/inference/infer.h"
#include "core/inference/price.h"
#include "core/inference/strategy.h"
#include "core/placement/text.h"
#include "core/rules/rule.h"

namespace shardplan {

// A strategy that a policy chose for a query, and its price.
struct Choice {
  const Rule& rule;
  const ProcessMesh& mesh;
  const OpQuery& query;
  const Signature& signature;
  Policy policy;
  const Strategy& strategy;
  const PricedAnswer& priced;
};

// A few lines for people: the signature, what each mesh dim does, what stays,
// what moves and why, and the cost. Of many operands it shows the first few.
std::string Explain(const Choice& choice, const PlacementText& text);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_EXPLAIN_H_
