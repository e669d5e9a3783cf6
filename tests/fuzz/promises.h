// What every answer promises about its tensors, reshards and costs.
#ifndef SHARDPLAN_TESTS_FUZZ_PROMISES_H_
#define SHARDPLAN_TESTS_FUZZ_PROMISES_H_

#include <cmath>

#include "server/codec/placement.h"
#include "shardplan/v1/reshard.pb.h"
#include "tests/fuzz/target.h"

namespace shardplan::fuzz {

// Costs are sums in any order, so these two allow for rounding.
inline bool AtMost(double a, double b) { return a <= b * (1 + 1e-9); }
inline bool AboutEqual(double a, double b) {
  return AtMost(a, b) && AtMost(b, a);
}

inline void CheckCost(const v1::Cost& cost) {
  REQUIRE(std::isfinite(cost.seconds()) && std::isfinite(cost.bytes_sent()));
  REQUIRE(cost.communication_seconds() >= 0 && cost.compute_seconds() >= 0);
  REQUIRE(cost.bytes_sent() >= 0 && cost.collectives() >= 0);
  REQUIRE(AboutEqual(cost.seconds() + cost.hidden_seconds(),
                     cost.communication_seconds() + cost.compute_seconds() +
                         cost.idle_seconds()));
}

// Requires that a further request could hold `message`.
inline TensorSpec ValidTensor(const v1::TensorSpec& message,
                              const ProcessMesh& mesh) {
  TensorSpec tensor;
  REQUIRE(server::Decode(message, mesh, tensor).ok());
  return tensor;
}

// `tensor` as `placement` would place it.
inline TensorSpec ValidTensor(v1::TensorSpec tensor,
                              const v1::TensorDistAttr& placement,
                              const ProcessMesh& mesh) {
  *tensor.mutable_dist_attr() = placement;
  return ValidTensor(tensor, mesh);
}

// The steps pass through valid placements, end at `to`, and cost their sum.
inline void CheckReshard(const v1::Reshard& reshard, const v1::TensorSpec& from,
                         const TensorSpec& to, const ProcessMesh& mesh) {
  TensorSpec reached = ValidTensor(from, mesh);
  double seconds = 0;
  for (const v1::Reshard::Step& step : reshard.steps()) {
    reached = ValidTensor(from, step.result(), mesh);
    CheckCost(step.cost());
    seconds += step.cost().seconds();
  }
  REQUIRE(reached.dist_attr == to.dist_attr);
  REQUIRE(AboutEqual(seconds, reshard.cost().seconds()));
}

}  // namespace shardplan::fuzz

#endif  // SHARDPLAN_TESTS_FUZZ_PROMISES_H_
