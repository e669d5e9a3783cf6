// What is left of the search space for a runtime that runs a framework's
// ordinary kernels on equal shards, and leaves their gradients to its autograd.
#ifndef SHARDPLAN_CORE_SEARCH_AUTOGRAD_H_
#define SHARDPLAN_CORE_SEARCH_AUTOGRAD_H_

#include "absl/status/status.h"
#include "core/inference/strategy.h"
#include "core/placement/mesh.h"
#include "core/program/program.h"

namespace shardplan {

// Refuses a request that allows kernels that communicate, or pins an uneven
// cut. The error names the field.
absl::Status CheckForAutograd(const ProcessMesh& mesh, const Program& program);

// Whether each dim is whole, or is cut evenly by one mesh dim.
bool AutogradStores(const ProcessMesh& mesh, ShapeView shape,
                    const DistAttr& dist_attr);

// Whether all cuts are even, all partials are sums or averages, and the kernel
// needs to know nothing of the other shards.
bool AutogradRuns(const ProcessMesh& mesh, const Answer& forward);

// Whether `backward`, an answer for `gradient`, is the derivative of what each
// process computes under `forward`.
bool AutogradDerives(const TypedOp& gradient, const Answer& forward,
                     const Answer& backward);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_AUTOGRAD_H_
