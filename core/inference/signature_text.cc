#include "core/inference/signature_text.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/base/errors.h"

namespace shardplan {
namespace {

constexpr size_t kLetters = 26;

std::string OperandName(const OperandSpecs& specs, int flat, int flat_count) {
  for (int i = 0; i < specs.size(); ++i) {
    const auto [first, count] = specs.Locate(i, flat_count);
    if (flat >= first + count) continue;
    return specs[i].is_list ? Indexed(specs[i].name, flat - first)
                            : specs[i].name;
  }
  return "";
}

std::string Note(const Factor& factor) {
  if (factor.role == Factor::Role::kWhole) return " (whole)";
  if (factor.reduce == Reduce::kNone) return "";
  return absl::StrCat(" (", ReduceName(factor.reduce), ")");
}

}  // namespace

SignatureText::SignatureText(const Rule& rule, const Signature& signature)
    : rule_(rule), signature_(signature), names_(signature.factors.size()) {
  const auto name_factors = [&](const Operand& operand) {
    for (const Dim dim : operand.dims) {
      for (const FactorId id : signature.FactorsOf(dim)) {
        if (!names_[id].empty()) continue;
        const size_t round = named_.size() / kLetters;
        names_[id] = static_cast<char>('a' + named_.size() % kLetters);
        if (round > 0) absl::StrAppend(&names_[id], round);
        named_.push_back(id);
      }
    }
  };
  for (const Operand& input : signature.inputs) name_factors(input);
  for (const Operand& output : signature.outputs) name_factors(output);
}

std::string SignatureText::InputName(int flat) const {
  return OperandName((signature_.form ? *signature_.form : rule_).inputs, flat,
                     signature_.inputs.size());
}

std::string SignatureText::OutputName(int flat) const {
  return OperandName((signature_.form ? *signature_.form : rule_).outputs, flat,
                     signature_.outputs.size());
}

std::string SignatureText::DimName(Dim dim) const {
  const auto factors = signature_.FactorsOf(dim);
  if (factors.empty()) return absl::StrCat(signature_.SizeOf(dim));
  if (factors.size() == 1) return names_[factors[0]];
  const auto append = [this](std::string* out, FactorId id) {
    out->append(names_[id]);
  };
  const auto shown = factors.subspan(0, kLetters);
  return absl::StrCat("(", absl::StrJoin(shown, " ", append),
                      shown.size() < factors.size() ? " ...)" : ")");
}

std::string SignatureText::ToString() const {
  const auto list = [this](absl::Span<const Operand> operands, auto name_of) {
    std::vector<std::string> shown;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].present) continue;
      if (shown.size() == kMaxShownOperands) {
        shown.emplace_back("...");
        break;
      }
      std::vector<std::string> dims;
      for (const Dim dim : operands[i].dims) dims.push_back(DimName(dim));
      shown.push_back(absl::StrCat((this->*name_of)(i), "[",
                                   absl::StrJoin(dims, " "), "]"));
    }
    return absl::StrJoin(shown, ", ");
  };
  std::string text =
      absl::StrCat(list(signature_.inputs, &SignatureText::InputName), " -> ",
                   list(signature_.outputs, &SignatureText::OutputName));
  for (size_t i = 0; i < named_.size(); ++i) {
    if (i == kLetters) return text + ", ...";
    const Factor& factor = signature_.factors[named_[i]];
    absl::StrAppend(
        &text, i == 0 ? ", with " : ", ", names_[named_[i]], "=",
        factor.size == kUnknownSize ? "?" : absl::StrCat(factor.size),
        Note(factor));
  }
  return text;
}

}  // namespace shardplan
