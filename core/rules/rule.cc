#include "core/rules/rule.h"

#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

void AddArguments(absl::Span<const TensorSpec> tensors, bool from_outputs,
                  Arguments& arguments) {
  for (const TensorSpec& tensor : tensors) {
    arguments.push_back({.shape = tensor.shape,
                         .dtype = tensor.dtype,
                         .present = !tensor.absent,
                         .from_outputs = from_outputs,
                         .request_index = static_cast<int>(arguments.size())});
  }
}

bool TakesSoMany(const OperandSpecs& operands, size_t count) {
  const int given = static_cast<int>(count);
  for (int i = given; i < operands.size(); ++i) {
    if (!operands[i].is_optional) return false;
  }
  return given <= operands.size() || operands.has_list();
}

// Checks which inputs are there, and adds omitted optional ones as absent.
absl::Status CompleteInputs(const Rule& rule, Arguments& inputs) {
  const int given = static_cast<int>(inputs.size());
  if (!TakesSoMany(rule.inputs, given)) {
    return Invalid("inputs: got ", given, given == 1 ? " tensor" : " tensors",
                   ", but ", rule.op, " takes (", rule.inputs.ToString(), ")");
  }
  for (int i = given; i < rule.inputs.size(); ++i) {
    inputs.push_back({.request_index = i});
  }
  for (int i = 0; i < rule.inputs.size(); ++i) {
    if (rule.inputs[i].is_optional) continue;
    const auto [first, count] = rule.inputs.Locate(i, inputs.size());
    for (int flat = first; flat < first + count; ++flat) {
      if (inputs[flat].present) continue;
      return Invalid(inputs[flat].Field(), ": got an absent tensor, but ",
                     rule.op, " needs its ", rule.inputs[i].name);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Signature> ApplyForm(const Rule& rule,
                                    absl::Span<const TensorSpec> inputs,
                                    absl::Span<const TensorSpec> outputs,
                                    absl::Span<const Attr> attrs) {
  OpCall call;
  call.op = rule.op;
  call.allowed = rule.allowed;
  AddArguments(inputs, /*from_outputs=*/false, call.inputs);
  AddArguments(outputs, /*from_outputs=*/true, call.outputs);
  RETURN_IF_ERROR(CompleteInputs(rule, call.inputs));
  RETURN_IF_ERROR(call.attrs.Bind(rule.op, rule.attrs, attrs));
  return rule.signature(call);
}

}  // namespace

OperandSpecs::OperandSpecs(const char* text) {
  for (absl::string_view name : absl::StrSplit(text, ", ", absl::SkipEmpty())) {
    const bool is_optional = absl::ConsumeSuffix(&name, "?");
    const bool is_list = absl::ConsumeSuffix(&name, "[]");
    push_back({std::string(name), is_optional, is_list});
  }
}

void OperandSpecs::push_back(OperandSpec spec) {
  if (spec.is_list) list_index_ = size();
  specs_.push_back(std::move(spec));
}

int OperandSpecs::Find(absl::string_view name) const {
  for (int i = 0; i < size(); ++i) {
    if (specs_[i].name == name) return i;
  }
  return -1;
}

std::string OperandSpecs::ToString() const {
  // A custom rule may have thousands, and a status message must stay short.
  constexpr size_t kMaxShown = 16;
  std::string text =
      absl::StrJoin(absl::MakeConstSpan(specs_).subspan(0, kMaxShown), ", ",
                    [](std::string* out, const OperandSpec& spec) {
                      absl::StrAppend(out, spec.name, spec.is_list ? "[]" : "",
                                      spec.is_optional ? "?" : "");
                    });
  if (specs_.size() > kMaxShown) {
    absl::StrAppend(&text, " and ", specs_.size() - kMaxShown, " more");
  }
  return text;
}

absl::StatusOr<Signature> ApplyRule(const Rule& rule,
                                    absl::Span<const TensorSpec> inputs,
                                    absl::Span<const TensorSpec> outputs,
                                    absl::Span<const Attr> attrs) {
  absl::StatusOr<Signature> signature = ApplyForm(rule, inputs, outputs, attrs);
  const Rule* const form = rule.second_form.get();
  if (signature.ok() || form == nullptr) return signature;
  absl::StatusOr<Signature> second = ApplyForm(*form, inputs, outputs, attrs);
  if (second.ok()) second->form = form;
  // The number of inputs tells which form's error the caller can use.
  if (second.ok() || (!TakesSoMany(rule.inputs, inputs.size()) &&
                      TakesSoMany(form->inputs, inputs.size()))) {
    signature = std::move(second);
  }
  return signature;
}

}  // namespace shardplan
