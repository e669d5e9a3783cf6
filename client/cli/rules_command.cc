#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/command.h"
#include "client/cli/json.h"
#include "client/cli/rule_lookup.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr char kHelp[] = R"(Usage:
  shardplan rules [OP]

Lists every op with its operands, or describes one with its attributes. An
operand marked ? is optional, and one marked [] is a list.
)";

std::string FormatOperands(const Operands& operands) {
  return absl::StrJoin(
      operands, ", ", [](std::string* out, const Operand& operand) {
        absl::StrAppend(out, operand.name(), operand.is_list() ? "[]" : "",
                        operand.is_optional() ? "?" : "");
      });
}

std::string FormatSignature(const Rule& rule) {
  return Printable(absl::StrCat(rule.op(), "(", FormatOperands(rule.inputs()),
                                ") -> ", FormatOperands(rule.outputs()),
                                rule.alias_of().empty() ? "" : "  alias of ",
                                rule.alias_of()));
}

void Describe(const Rule& rule, const v1::ListRulesResponse& rules) {
  Table attrs;
  for (const v1::ListRulesResponse::Attr& attr : rule.attrs()) {
    attrs.push_back(
        {attr.name(), attr.type(),
         attr.has_default_value()
             ? absl::StrCat("default ", ToJson(attr.default_value()))
             : "required",
         attr.alias().empty() ? ""
                              : absl::StrCat("also spelled ", attr.alias())});
  }
  std::cout << FormatSignature(rule) << "\n";
  if (rule.has_second_form()) {
    std::cout << "or " << FormatSignature(rule.second_form()) << "\n";
  }
  std::cout << FormatTable(attrs, "  ");
  for (const Rule& other : rules.rules()) {
    if (other.alias_of() == rule.op()) {
      std::cout << "  also named " << Printable(other.op()) << "\n";
    }
  }
}

// The server suggests the nearest names when it is asked to place the op.
absl::Status UnknownOpError(const Client& client, const std::string& op) {
  v1::InferSpmdRequest request;
  request.set_op(op);
  request.mutable_process_mesh()->add_shape(1);
  absl::Status status = client.InferSpmd(request).status();
  if (absl::IsNotFound(status)) return status;
  return absl::NotFoundError(absl::StrCat("no rule is listed for '", op, "'"));
}

absl::Status Rules(const Invocation& call) {
  if (call.arguments.size() > 1) {
    return absl::InvalidArgumentError("rules takes at most one OP");
  }
  ASSIGN_OR_RETURN(const v1::ListRulesResponse rules, call.client.ListRules());
  if (call.arguments.empty()) {
    if (call.json) {
      std::cout << ToJson(rules) << "\n";
    } else {
      for (const Rule& rule : rules.rules()) {
        std::cout << FormatSignature(rule) << "\n";
      }
    }
    return absl::OkStatus();
  }

  const Rule* rule = FindRule(rules, call.arguments[0]);
  if (rule == nullptr) return UnknownOpError(call.client, call.arguments[0]);
  if (call.json) {
    v1::ListRulesResponse only;
    *only.add_rules() = *rule;
    std::cout << ToJson(only) << "\n";
  } else {
    Describe(*rule, rules);
  }
  return absl::OkStatus();
}

}  // namespace

Command RulesCommand() {
  return {.name = "rules",
          .summary = "list the ops, or describe one",
          .help = kHelp,
          .run = Rules};
}

}  // namespace shardplan::cli
