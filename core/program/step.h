// Makes the program of a whole step from a graph, pass by pass.
#ifndef SHARDPLAN_CORE_PROGRAM_STEP_H_
#define SHARDPLAN_CORE_PROGRAM_STEP_H_

#include <optional>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/placement/text.h"
#include "core/program/graph.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

// What a request says of a step, beside its graph.
struct StepOptions {
  std::optional<Training> training;
  bool fused = false;
};

// Checks all that does not depend on the nodes' operands or on the mesh.
absl::Status CheckOptions(const Graph& graph, const StepOptions& options);

// `options` have been checked. Errors name the request's fields.
absl::StatusOr<Program> MakeStep(const Graph& graph, const StepOptions& options,
                                 const Schedule& schedule, RuleBook& rules,
                                 const PlacementText& text, const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_STEP_H_
