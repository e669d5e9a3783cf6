// The trainer "shardplan", which is the PyTorch bridge.
#ifndef SHARDPLAN_CORE_JOB_BRIDGE_H_
#define SHARDPLAN_CORE_JOB_BRIDGE_H_

#include <string>

#include "core/job/job.h"

namespace shardplan {

bool BridgeCanRun(const Job& job, const Layout& layout);

// Python that plans a model on the layout's mesh, or a comment on what the
// bridge lacks for it.
std::string BridgeConfig(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_BRIDGE_H_
