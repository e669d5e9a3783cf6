#include "client/cli/rule_lookup.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace shardplan::cli {

const Rule* FindRule(const v1::ListRulesResponse& rules, absl::string_view op) {
  for (const Rule& rule : rules.rules()) {
    // An op and its in-place twin have one rule.
    if (absl::StripSuffix(rule.op(), "_") == absl::StripSuffix(op, "_")) {
      return &rule;
    }
  }
  return nullptr;
}

std::vector<std::string> OperandNames(const Operands& operands, int count) {
  std::vector<std::string> names;
  for (int i = 0; i < operands.size() && std::ssize(names) < count; ++i) {
    if (!operands[i].is_list()) {
      names.push_back(operands[i].name());
      continue;
    }
    // A list takes what the later operands leave, if their number is fixed.
    bool settled = true;
    for (int later = i + 1; later < operands.size(); ++later) {
      settled &= !operands[later].is_list() && !operands[later].is_optional();
    }
    if (!settled) break;
    for (int item = 0; item <= count - operands.size(); ++item) {
      names.push_back(absl::StrCat(operands[i].name(), "[", item, "]"));
    }
  }
  while (std::ssize(names) < count) {
    names.push_back(absl::StrCat("#", names.size()));
  }
  return names;
}

}  // namespace shardplan::cli
