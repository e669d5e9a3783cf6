// A named layout as a PlanGraph request: a mesh, pins and conventions.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_REQUEST_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_REQUEST_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/cost/cluster.h"
#include "core/job/job.h"
#include "core/plan/plan.h"
#include "core/rules/registry.h"
#include "core/search/query.h"

namespace shardplan {

struct LayoutRequest {
  Shape mesh_shape;  // Any pipeline is the first dim.
  std::vector<std::string> dim_names;
  ClusterSpec cluster;
  GraphQuery query;
  bool context_parallel = false;
};

// `layout` passes CheckLayout. The graph is one microbatch of all the data
// devices. Its segments are the embedding, each layer and the head. The budget
// is one that any plan fits.
LayoutRequest RequestFor(const Job& job, const Layout& layout);

// The same graph with no pins, for CHEAPEST to place within the device's
// memory. Its mesh has a dim for the pipeline, one for data and one for the
// rest.
LayoutRequest FreeRequestFor(const Job& job, const Layout& layout);

// What PlanGraph answers.
absl::StatusOr<Plan> PlanRequest(const LayoutRequest& request,
                                 const RuleRegistry& rules, const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_REQUEST_H_
