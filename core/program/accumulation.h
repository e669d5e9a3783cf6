// Sums the parameters' gradients over a step's microbatches.
#ifndef SHARDPLAN_CORE_PROGRAM_ACCUMULATION_H_
#define SHARDPLAN_CORE_PROGRAM_ACCUMULATION_H_

#include "absl/status/status.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

// Passes each parameter's gradient through a node whose result, the
// accumulator, is held throughout and becomes the output. The node is placed
// like any other, so an accumulator that stays partial is ZeRO-1's, and one
// that is cut is ZeRO-2's or ZeRO-3's.
absl::Status AddAccumulators(RuleBook& rules, Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_ACCUMULATION_H_
