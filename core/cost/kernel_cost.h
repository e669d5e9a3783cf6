// What one kernel costs when its factors are cut in a certain way.
#ifndef SHARDPLAN_CORE_COST_KERNEL_COST_H_
#define SHARDPLAN_CORE_COST_KERNEL_COST_H_

#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/factor_cuts.h"

namespace shardplan {

// Checks that the sizes of the `given` inputs and of all results are known, as
// all below need. Errors are about "inputs[i]" or "outputs[i]".
absl::Status CheckPriceable(const Signature& signature,
                            absl::Span<const TensorSpec> given);

// The kernel's time, plus the cost of its obligations. Operands that are
// shape-only or not present count for nothing, and a gradient op has flops only
// for the gradients that are present.
Cost KernelCost(const Signature& signature, const FactorCuts& cuts,
                const ProcessMesh& mesh, const Cluster& cluster);

// What the kernel holds while it runs, beside its operands and results.
double ScratchBytes(const Signature& signature, const FactorCuts& cuts,
                    const ProcessMesh& mesh);

// A collective that a kernel runs itself, to meet an obligation.
struct SizedExchange {
  ObligationKind owed;
  MeshDimSet mesh_dims;
  StepKind kind;
  absl::string_view what;
  double local_bytes;  // What the first process puts in.
};

// Those that the kernel runs under these cuts, in order.
std::vector<SizedExchange> ExchangesOf(const Signature& signature,
                                       const FactorCuts& cuts,
                                       const ProcessMesh& mesh);

Cost ExchangeCost(const SizedExchange& exchange, const ProcessMesh& mesh,
                  const Cluster& cluster);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_KERNEL_COST_H_
