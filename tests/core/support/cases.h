// Table-driven tests of one call, written as a line of words:
//
//   matmul @2x4 64x32[dp,tp] bfloat16:32x?[-,-]sum(dp) transpose_y=false
//
// The mesh is 2x2 unless "@" gives one, and its dims are dp, tp, cp, ep and pp.
// "dp+tp" cuts a dim twice, "?" is an unknown size, "[]" a scalar and "_"
// absent. Tensors after "<-" are outputs to follow in reverse; after "=>",
// outputs that only give their shapes. An answer reads
//
//   [dp,tp] [tp,-] -> 64x48[dp,-]sum(tp) owes local_shape(dp)
#ifndef SHARDPLAN_TESTS_CORE_SUPPORT_CASES_H_
#define SHARDPLAN_TESTS_CORE_SUPPORT_CASES_H_

#include <initializer_list>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/inference/infer.h"
#include "core/rules/custom_rule.h"

namespace shardplan {

struct Case {
  absl::string_view why;
  absl::string_view call;
  absl::string_view want;
};

struct ParsedCall {
  absl::string_view op;
  ProcessMesh mesh;
  OpQuery query;
};

// The result refers to `call`.
ParsedCall ParseCall(absl::string_view call);
PlacementText MeshText(size_t mesh_rank);
TensorSpec ParseTensor(absl::string_view word);
std::string Format(const Answer& answer);

// The answer to `call`, or its error as "CODE: message".
std::string Ask(absl::string_view call,
                const std::vector<CustomRuleText>& custom_rules = {});

void ExpectAnswers(std::initializer_list<Case> cases,
                   const std::vector<CustomRuleText>& custom_rules = {});

// Each call is INVALID_ARGUMENT, with a message that contains `want`.
void ExpectRefusals(std::initializer_list<Case> cases,
                    const std::vector<CustomRuleText>& custom_rules = {});

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SUPPORT_CASES_H_
