// What goes into a planning policy, and what comes out.
#ifndef SHARDPLAN_CORE_GRAPH_JOB_H_
#define SHARDPLAN_CORE_GRAPH_JOB_H_

#include <vector>

#include "core/base/stop.h"
#include "core/graph/program.h"
#include "core/graph/timeline.h"
#include "core/inference/infer.h"

namespace shardplan {

struct PlanningJob {
  const ProcessMesh& mesh;
  const Pricing& pricing;
  const Program& program;
  const Timeline& timeline;
  WorkMeter& meter;  // For all but the solver.
  // For searches with meters of their own: it adds their work to `meter`.
  const Stop& counted_stop;

  // Counts one of those as if it ends before its first poll.
  absl::Status CountSearch() const {
    meter.Add(WorkMeter::kUnitsPerPoll / 16);
    return meter.Check();
  }
};

// All else in a plan follows from these.
struct Decisions {
  std::vector<DistAttr> inputs;
  std::vector<Strategy> strategies;  // By step.
  std::vector<DistAttr> results;
  std::vector<Holding> holdings;  // By tensor.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_JOB_H_
