// How the gradient op of an op is called.
#ifndef SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_
#define SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

struct GradientCall {
  const Rule* rule;
  Ties input_ties;
  Ties output_ties;
  std::vector<Attr> attrs;
};

// Fails with NOT_FOUND if the op has no gradient.
absl::StatusOr<GradientCall> FindGradientCall(const TypedOp& forward,
                                              RuleBook& rules);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_
