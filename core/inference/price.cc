#include "core/inference/price.h"

#include <utility>

namespace shardplan {

PricedAnswer Price(const Signature& signature, const Strategy& strategy,
                   absl::Span<const TensorSpec> given,
                   std::vector<Reshard> reshards, const ProcessMesh& mesh,
                   const Cluster& cluster) {
  PricedAnswer priced = {.answer = Place(signature, strategy, given),
                         .reshards = std::move(reshards)};
  for (const Obligation& obligation : priced.answer.obligations) {
    priced.obligation_costs.push_back(
        obligation.kind == ObligationKind::kKernelCommunicates
            ? ExchangeCost(signature, strategy.cuts, mesh, cluster)
            : Cost());
  }
  for (const Reshard& reshard : priced.reshards) priced.cost += reshard.cost;
  priced.cost += KernelCost(signature, strategy.cuts, mesh, cluster);
  return priced;
}

}  // namespace shardplan
