// Derives the backward pass of a training step.
#ifndef SHARDPLAN_CORE_PROGRAM_BACKWARD_H_
#define SHARDPLAN_CORE_PROGRAM_BACKWARD_H_

#include "absl/status/status.h"
#include "core/program/graph.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

// The op that the contract prescribes for sums of gradients.
inline constexpr absl::string_view kSumOp = "add_n";

// The nearest placement in which a gradient can be handed in: with no partials,
// and no cut along a dim of size 1, which no node's result has.
DistAttr ForGradient(ShapeView shape, const DistAttr& dist_attr);

// Appends to `program`, which was made of `graph`, the seeds, each needed
// node's gradient and the sums where gradients meet. Each trained input that a
// seed depends on gets a result, and a parameter optimizer state. Fails rather
// than leave out a path that the rules have no gradient for.
absl::Status AddBackwardPass(const Graph& graph, const Training& training,
                             RuleBook& rules, Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_BACKWARD_H_
