#include "core/program/gradient_call.h"

#include <string>

#include "absl/algorithm/container.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

using Kind = Tie::Kind;

constexpr absl::string_view kSuffix = "_grad";

bool Answers(const AttrSpec& spec, absl::string_view name) {
  return !name.empty() && (name == spec.name || name == spec.alias);
}

// The forward op's attributes that the gradient op takes. Where the two have
// different defaults, the forward op's is spelled out.
std::vector<Attr> InheritedAttrs(const TypedOp& forward, const Rule& gradient) {
  std::vector<Attr> attrs;
  const bool drew_nothing =
      !forward.signature.random &&
      absl::c_none_of(gradient.attrs, [](const AttrSpec& spec) {
        return spec.name == "is_test";
      });
  for (const AttrSpec& taken : gradient.attrs) {
    // Without is_test, only a rate of 0 says that nothing was dropped.
    if (drew_nothing && taken.name == "dropout") continue;
    const auto source =
        absl::c_find_if(forward.rule->attrs, [&](const AttrSpec& spec) {
          return Answers(taken, spec.name) || Answers(taken, spec.alias);
        });
    if (source == forward.rule->attrs.end()) continue;
    const auto given = absl::c_find_if(forward.attrs, [&](const Attr& attr) {
      return Answers(*source, attr.name);
    });
    if (given != forward.attrs.end()) {
      attrs.push_back({Answers(taken, given->name) ? given->name : taken.name,
                       given->value});
    } else if (source->default_value &&
               source->default_value != taken.default_value) {
      attrs.push_back({taken.name, *source->default_value});
    }
  }
  absl::c_sort(attrs,
               [](const Attr& a, const Attr& b) { return a.name < b.name; });
  return attrs;
}

// A custom op's gradient takes its inputs, then its results' gradients.
absl::Status TieByPosition(const TypedOp& forward, GradientCall& call) {
  const auto inputs = static_cast<int>(forward.signature.inputs.size());
  const auto results = static_cast<int>(forward.signature.outputs.size());
  if (call.rule->inputs.size() != inputs + results ||
      call.rule->outputs.size() != inputs) {
    return Invalid("the rule of ", call.rule->op, " has ",
                   call.rule->inputs.size(), " inputs and ",
                   call.rule->outputs.size(), " outputs, but needs ",
                   inputs + results, " and ", inputs);
  }
  for (int slot = 0; slot < inputs; ++slot) {
    call.input_ties.push_back({Kind::kInput, slot});
    call.output_ties.push_back({Kind::kInputGradient, slot});
  }
  for (int slot = 0; slot < results; ++slot) {
    call.input_ties.push_back({Kind::kOutputGradient, slot});
  }
  return absl::OkStatus();
}

void TieByName(const TypedOp& forward, GradientCall& call) {
  const Rule& rule = *forward.rule;
  const auto inputs = static_cast<int>(forward.signature.inputs.size());
  const auto results = static_cast<int>(forward.signature.outputs.size());
  for (const OperandSpec& operand : call.rule->inputs) {
    Kind kind = Kind::kInput;
    int index = rule.inputs.Find(operand.name);
    if (index < 0) {
      kind = Kind::kOutput;
      index = rule.outputs.Find(operand.name);
    }
    if (index < 0) {
      kind = Kind::kOutputGradient;
      index = rule.outputs.Find(absl::StripSuffix(operand.name, kSuffix));
    }
    const auto [first, count] = kind == Kind::kInput
                                    ? rule.inputs.Locate(index, inputs)
                                    : rule.outputs.Locate(index, results);
    for (int i = 0; i < count; ++i)
      call.input_ties.push_back({kind, first + i});
  }
  for (const OperandSpec& operand : call.rule->outputs) {
    const auto [first, count] = rule.inputs.Locate(
        rule.inputs.Find(absl::StripSuffix(operand.name, kSuffix)), inputs);
    for (int i = 0; i < count; ++i)
      call.output_ties.push_back({Kind::kInputGradient, first + i});
  }
}

}  // namespace

absl::StatusOr<GradientCall> FindGradientCall(const TypedOp& forward,
                                              RuleBook& rules) {
  GradientCall call;
  ASSIGN_OR_RETURN(call.rule,
                   rules.Find(absl::StrCat(forward.rule->op, kSuffix)));
  call.attrs = InheritedAttrs(forward, *call.rule);
  if (call.rule->is_gradient) {
    TieByName(forward, call);
  } else {
    RETURN_IF_ERROR(TieByPosition(forward, call));
  }
  return call;
}

}  // namespace shardplan
