// A caller's own rule for an op that is not built in.
#ifndef SHARDPLAN_CORE_RULES_CUSTOM_RULE_H_
#define SHARDPLAN_CORE_RULES_CUSTOM_RULE_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/rules/rule.h"

namespace shardplan {

// The fields of the wire's CustomRule.
struct CustomRuleText {
  absl::string_view op;
  absl::string_view signature;
  std::vector<std::pair<absl::string_view, int64_t>> sizes;
  std::vector<absl::string_view> whole;
  std::vector<absl::string_view> summed;
};

// The rule borrows nothing from `text`. Errors are about the fields of `text`.
absl::StatusOr<Rule> CompileCustomRule(const CustomRuleText& text);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_CUSTOM_RULE_H_
