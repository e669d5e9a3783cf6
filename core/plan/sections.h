// Divides a plan by the scopes of its nodes, and groups the layers that are
// planned alike.
#ifndef SHARDPLAN_CORE_PLAN_SECTIONS_H_
#define SHARDPLAN_CORE_PLAN_SECTIONS_H_

#include <vector>

#include "core/plan/likeness.h"

namespace shardplan {

std::vector<Summary::SectionGroup> GroupSections(const Assembly& assembly,
                                                 const Likeness& likeness);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_SECTIONS_H_
