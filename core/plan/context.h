// What goes into a planning policy, and what comes out.
#ifndef SHARDPLAN_CORE_PLAN_CONTEXT_H_
#define SHARDPLAN_CORE_PLAN_CONTEXT_H_

#include <vector>

#include "core/base/stop.h"
#include "core/inference/infer.h"
#include "core/program/program.h"
#include "core/program/timeline.h"

namespace shardplan {

struct PlanContext {
  const ProcessMesh& mesh;
  const Pricing& pricing;
  const Program& program;
  const Timeline& timeline;
  bool dtensor_compatible;  // As in the request.
  WorkMeter& meter;         // For all but the solver.
  // For searches with meters of their own: it adds their work to `meter`.
  const Stop& counted_stop;
  int64_t budget = 0;        // Bytes. 0: none.
  ProcessGroup stages = {};  // The processes that differ only in their stage.
  bool autograd_compatible = false;  // As in the request.

  // Whether the tensor's collectives cost less than an activation's.
  bool IsBucketed(int tensor) const {
    return program.tensors[tensor].kind != TensorKind::kActivation &&
           pricing.cluster.overheads().bucket_share != 1;
  }
  // Tensors with the same one pay the same for their reshards.
  int TariffOf(int tensor) const {
    return 2 * program.tensors[tensor].type + (IsBucketed(tensor) ? 1 : 0);
  }
  size_t TariffCount() const { return 2 * program.types.size(); }
  Cluster ClusterOf(int tensor) const {
    return IsBucketed(tensor) ? pricing.cluster.ForBuckets() : pricing.cluster;
  }

  // Counts one of those as if it ends before its first poll.
  absl::Status CountSearch() const {
    meter.Add(WorkMeter::kUnitsPerPoll / 16);
    return meter.Check();
  }
};

// All else in a plan follows from these.
struct Decisions {
  std::vector<DistAttr> inputs;
  std::vector<Strategy> strategies;  // By node.
  std::vector<DistAttr> outputs;
  std::vector<CopyReuse> reuses;  // By tensor.
  // By forward node: whether it runs again if that spares holding a result.
  std::vector<bool> replayed;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_CONTEXT_H_
