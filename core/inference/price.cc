#include "core/inference/price.h"

#include <utility>

namespace shardplan {

PricedAnswer Price(const Signature& signature, const Strategy& strategy,
                   absl::Span<const TensorSpec> given,
                   std::vector<Reshard> reshards, const ProcessMesh& mesh,
                   const Cluster& cluster) {
  PricedAnswer priced = {.answer = Place(signature, strategy, given),
                         .reshards = std::move(reshards)};
  priced.exchanges = ExchangesOf(signature, strategy.cuts, mesh);
  for (const Obligation& obligation : priced.answer.obligations) {
    Cost& cost = priced.obligation_costs.emplace_back();
    for (const SizedExchange& exchange : priced.exchanges) {
      if (exchange.owed != obligation.kind) continue;
      cost += ExchangeCost(exchange, mesh, cluster);
    }
  }
  for (const Reshard& reshard : priced.reshards) priced.cost += reshard.cost;
  priced.cost += KernelCost(signature, strategy.cuts, mesh, cluster);
  return priced;
}

}  // namespace shardplan
