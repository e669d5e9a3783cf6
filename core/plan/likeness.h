// Tells which inputs and nodes are planned alike.
#ifndef SHARDPLAN_CORE_PLAN_LIKENESS_H_
#define SHARDPLAN_CORE_PLAN_LIKENESS_H_

#include <vector>

#include "core/plan/summarize.h"

namespace shardplan {

// A number for each, which is equal where the op, the types, the placements and
// the reshards are. Names and attributes do not count.
struct Likeness {
  std::vector<int> inputs;
  std::vector<int> nodes;
};

Likeness FindLikeness(const Assembly& assembly);

// The distinct labels with which nodes read the tensor, in order.
Ids LabelsRead(const Assembly& assembly, int tensor);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_LIKENESS_H_
