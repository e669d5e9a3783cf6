// Memory by kind, through a plan's time.
#ifndef SHARDPLAN_CORE_PLAN_MEMORY_CURVE_H_
#define SHARDPLAN_CORE_PLAN_MEMORY_CURVE_H_

#include "core/plan/summarize.h"

namespace shardplan {

// Sets the summary's `memory_curve`, and its `memory`, which is the first of
// the curve's highest points. It takes linear time.
void TraceMemory(const Assembly& assembly, Summary& summary);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_MEMORY_CURVE_H_
