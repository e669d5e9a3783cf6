#include "core/rules/rule_book.h"

#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {

absl::Status RuleBook::AddCustomRule(const CustomRuleText& text) {
  if (builtin_.Find(text.op) != nullptr) {
    return Invalid("op: got ", Quote(text.op),
                   ", but a custom rule cannot replace a built-in one");
  }
  ASSIGN_OR_RETURN(Rule rule, CompileCustomRule(text));
  if (!custom_.emplace(text.op, std::move(rule)).second) {
    return Invalid("op: got ", Quote(text.op),
                   " twice, but each op has one rule");
  }
  return absl::OkStatus();
}

absl::StatusOr<const Rule*> RuleBook::Find(absl::string_view op) {
  if (op.empty()) return Invalid("op: got nothing, but a name is required");
  if (const Rule* rule = builtin_.Find(op)) {
    if (allowed_.empty()) return rule;
    Rule& widened = widened_.try_emplace(rule, *rule).first->second;
    widened.allowed = allowed_;
    return &widened;
  }
  if (const auto own = custom_.find(op); own != custom_.end()) {
    return &own->second;
  }
  const auto forward = custom_.find(absl::StripSuffix(op, "_grad"));
  if (forward == custom_.end() || forward->second.is_gradient) {
    // Working in place, which Paddle marks with a last "_", changes no
    // placement. This comes last so that custom rules may have such names.
    const std::string twin = absl::EndsWith(op, "_")
                                 ? std::string(absl::StripSuffix(op, "_"))
                                 : absl::StrCat(op, "_");
    if (builtin_.Find(twin) != nullptr) return Find(twin);
    return builtin_.NotFound(op);
  }
  return &custom_.emplace(op, DeriveGradient(forward->second, {}))
              .first->second;
}

}  // namespace shardplan
