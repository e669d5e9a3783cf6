#include "tests/core/rules/op_table.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/rules/registry.h"

namespace shardplan {
namespace {

constexpr absl::string_view kIntroduction = R"(# Ops

`./dev generate` writes this page from the registry. `shardplan rules OP` shows the same for the
server that you talk to.

`?` marks an optional operand and `[]` a list of one or more tensors. An attribute without a
default is required, and `a/b` are two spellings of one. Floats are shown to six digits.
An op with two lists of operands takes either. [Op notes](op-notes.md) has what the names do not
tell, such as the in-place names and the attributes that every op accepts.

| Op | Inputs | Outputs | Attributes |
|---|---|---|---|
)";

std::string Format(const AttrValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  if (const auto* number = std::get_if<double>(&value)) {
    return absl::StrCat(*number);
  }
  if (const auto* text = std::get_if<absl::string_view>(&value)) {
    return absl::StrCat("\"", *text, "\"");
  }
  return FormatSizes(std::get<IntList>(value));
}

std::string Format(const AttrSpecs& specs) {
  std::vector<std::string> attrs;
  for (const AttrSpec& spec : specs) {
    attrs.push_back(absl::StrCat(
        spec.name, spec.alias.empty() ? "" : "/", spec.alias, ": ",
        AttrTypeName(spec.type),
        spec.default_value ? " = " + Format(*spec.default_value) : ""));
  }
  return absl::StrJoin(attrs, ", ");
}

std::string BothForms(const Rule& rule, OperandSpecs Rule::*operands) {
  std::string first = (rule.*operands).ToString();
  if (rule.second_form == nullptr) return first;
  const std::string second = (*rule.second_form.*operands).ToString();
  return second == first ? first : absl::StrCat(first, " *or* ", second);
}

}  // namespace

std::string OpTable() {
  std::string page(kIntroduction);
  for (const Rule* rule : BuiltinRules().SortedByOp()) {
    const std::string same_as =
        rule->alias_of.empty() ? "" : " (as `" + rule->alias_of + "`)";
    absl::StrAppend(&page, "| `", rule->op, "`", same_as, " | ",
                    BothForms(*rule, &Rule::inputs), " | ",
                    BothForms(*rule, &Rule::outputs), " | ",
                    Format(rule->attrs), " |\n");
  }
  return page;
}

}  // namespace shardplan
