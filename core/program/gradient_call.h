// How the gradient op of a kernel is called.
#ifndef SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_
#define SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/program/program.h"
#include "core/rules/rule_book.h"

namespace shardplan {

struct GradientCall {
  const Rule* rule;
  absl::InlinedVector<TypedOp::Tie, 4> ties;  // By input.
  Ids differentiated;  // By output: the forward input that it is the gradient
                       // of.
  std::vector<Attr> attrs;
};

// Fails with NOT_FOUND if the op has no gradient.
absl::StatusOr<GradientCall> FindGradientCall(const TypedOp& forward,
                                              RuleBook& rules);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_GRADIENT_CALL_H_
