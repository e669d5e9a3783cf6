// Derives the backward pass of a training step.
#ifndef SHARDPLAN_CORE_PROGRAM_BACKWARD_H_
#define SHARDPLAN_CORE_PROGRAM_BACKWARD_H_

#include "absl/status/status.h"
#include "core/program/graph.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

// Appends to `program`, which was made of `graph`, the loss's seed, each needed
// node's gradient and the sums where gradients meet. Each parameter that the
// loss depends on, unless frozen, gets a result and optimizer state. Fails
// rather than leave out a path that the rules have no gradient for.
absl::Status AddBackwardPass(const Graph& graph, const Training& training,
                             RuleBook& rules, Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_BACKWARD_H_
