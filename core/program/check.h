// Checks a graph, and infers its shapes.
#ifndef SHARDPLAN_CORE_PROGRAM_CHECK_H_
#define SHARDPLAN_CORE_PROGRAM_CHECK_H_

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/placement/text.h"
#include "core/program/graph.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

// Errors name the request's field, and the node or tensor. Floating-point
// parameters take any `compute_dtype`.
absl::StatusOr<Program> CheckGraph(const Graph& graph, RuleBook& rules,
                                   const PlacementText& text, const Stop& stop,
                                   std::optional<DType> compute_dtype);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_CHECK_H_
