#include "core/rules/rule_book.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

// Requests stored with release 0.1.0 may have their own rules for these.
constexpr absl::string_view kBuiltInLater[] = {
    "fast_rms_norm", "fused_rms_norm_ext", "linear_cross_entropy",
    "moe_combine",   "moe_gate_dispatch",  "nansum",
    "tril"};

}  // namespace

absl::Status RuleBook::AddCustomRule(const CustomRuleText& text) {
  if (builtin_.Find(text.op) != nullptr &&
      std::ranges::count(kBuiltInLater, absl::StripSuffix(text.op, "_grad")) ==
          0) {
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
  if (const auto own = custom_.find(op); own != custom_.end()) {
    return &own->second;
  }
  const auto forward = custom_.find(absl::StripSuffix(op, "_grad"));
  if (forward != custom_.end() && !forward->second.is_gradient) {
    return &custom_.emplace(op, DeriveGradient(forward->second, {}))
                .first->second;
  }
  const Rule* rule = builtin_.Find(op);
  if (rule == nullptr) {
    // Working in place, which Paddle marks with a last "_", changes no
    // placement.
    rule = builtin_.Find(absl::EndsWith(op, "_")
                             ? std::string(absl::StripSuffix(op, "_"))
                             : absl::StrCat(op, "_"));
  }
  if (rule == nullptr) return builtin_.NotFound(op);
  if (allowed_.empty()) return rule;
  Rule& widened = widened_.try_emplace(rule, *rule).first->second;
  widened.allowed = allowed_;
  return &widened;
}

}  // namespace shardplan
