#ifndef SHARDPLAN_CORE_RULES_RULE_BOOK_H_
#define SHARDPLAN_CORE_RULES_RULE_BOOK_H_

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/rules/custom_rule.h"
#include "core/rules/registry.h"

namespace shardplan {

// The rules that one request may use: the built-in ones and its own.
class RuleBook {
 public:
  explicit RuleBook(const RuleRegistry& builtin) : builtin_(builtin) {}

  // Refuses a name that is taken. Errors are about the fields of `text`.
  absl::Status AddCustomRule(const CustomRuleText& text);

  // Lets the rules offer strategies that owe `kind`, which only some callers
  // can meet. It comes before any Find.
  void Allow(ObligationKind kind) { allowed_.insert(kind); }

  // Derives a custom op's gradient when it is first asked for, unless the
  // request has its own rule for it. The rule lives as long as the book.
  absl::StatusOr<const Rule*> Find(absl::string_view op);

 private:
  const RuleRegistry& builtin_;
  std::map<std::string, Rule, std::less<>> custom_;
  ObligationSet allowed_;
  std::map<const Rule*, Rule> widened_;  // Built-in rules, with `allowed_`.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_RULE_BOOK_H_
