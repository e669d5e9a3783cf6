// What one op costs under a strategy.
#ifndef SHARDPLAN_CORE_INFERENCE_PRICE_H_
#define SHARDPLAN_CORE_INFERENCE_PRICE_H_

#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/cost/kernel_cost.h"
#include "core/inference/strategy.h"
#include "core/reshard/reshard.h"

namespace shardplan {

struct PricedAnswer {
  Answer answer;
  absl::InlinedVector<Cost, 2> obligation_costs;  // Per obligation.
  std::vector<SizedExchange> exchanges;           // Of all obligations.
  // Per input, from as given to as needed. None in REVERSE.
  std::vector<Reshard> reshards;
  Cost cost;  // Of the reshards, the kernel and the obligations.
};

// Places the `given` inputs as `strategy` says, and adds up the costs.
PricedAnswer Price(const Signature& signature, const Strategy& strategy,
                   absl::Span<const TensorSpec> given,
                   std::vector<Reshard> reshards, const ProcessMesh& mesh,
                   const Cluster& cluster);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_PRICE_H_
