// The trainer "shardplan", which is the PyTorch bridge.
#ifndef SHARDPLAN_CORE_JOB_BRIDGE_H_
#define SHARDPLAN_CORE_JOB_BRIDGE_H_

#include <string>

#include "core/job/job.h"

namespace shardplan {

// Python that plans and parallelizes a model on the layout's mesh, with its
// microbatches and stages.
std::string BridgeConfig(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_BRIDGE_H_
