#include "core/rules/attrs.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <string>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/errors.h"
#include "core/placement/shape.h"

namespace shardplan {
namespace {

constexpr absl::string_view kUndefinedDType = "undefined";

template <typename Value, typename Preset>
AttrSpec Declare(absl::string_view name, AttrType type, const Preset& preset) {
  AttrSpec spec = {.name = name, .type = type};
  if (preset) spec.default_value.emplace(static_cast<Value>(*preset));
  return spec;
}

AttrSpec DeclareText(absl::string_view name, AttrType type,
                     const char* preset) {
  AttrSpec spec = {.name = name, .type = type};
  if (preset != nullptr) spec.default_value.emplace(absl::string_view(preset));
  return spec;
}

// The name of a dtype that is given by name, or by its number in Paddle's
// VarType. Empty if the value is neither.
absl::string_view DTypeText(const AttrValue& value) {
  constexpr std::pair<double, absl::string_view> kNumbered[] = {
      {-1, kUndefinedDType}, {0, "bool"},      {1, "int16"},
      {2, "int32"},          {3, "int64"},     {4, "float16"},
      {5, "float32"},        {6, "float64"},   {20, "uint8"},
      {21, "int8"},          {22, "bfloat16"}, {23, "complex64"},
      {24, "complex128"}};
  if (const auto* text = std::get_if<absl::string_view>(&value)) return *text;
  for (const auto& [number, name] : kNumbered) {
    if (value == AttrValue(number)) return name;
  }
  return "";
}

bool FitsText(const AttrSpec& spec, absl::string_view text) {
  if (!spec.choices.empty()) {
    return std::count(spec.choices.begin(), spec.choices.end(), text) > 0;
  }
  switch (spec.type) {
    case AttrType::kStr:
      return true;
    case AttrType::kFloat:  // JSON has no number for these.
      return text == "inf" || text == "-inf" ||
             (text == "nan" && spec.is_scalar);
    case AttrType::kDType:
      return ParseDType(text).has_value() ||
             (text == kUndefinedDType &&
              spec.default_value == AttrValue(kUndefinedDType));
    default:
      return false;
  }
}

bool Fits(const AttrSpec& spec, const AttrValue& value) {
  if (spec.type == AttrType::kDType) return FitsText(spec, DTypeText(value));
  if (spec.is_scalar && std::holds_alternative<bool>(value)) return true;
  if (const auto* number = std::get_if<double>(&value)) {
    return spec.type == AttrType::kFloat
               ? spec.is_scalar || !std::isnan(*number)
               : spec.type == AttrType::kInt && ToInteger(*number).has_value();
  }
  if (const auto* text = std::get_if<absl::string_view>(&value)) {
    return FitsText(spec, *text);
  }
  return spec.type == (std::holds_alternative<bool>(value) ? AttrType::kBool
                                                           : AttrType::kInts);
}

std::string Describe(const AttrValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  if (const auto* number = std::get_if<double>(&value)) {
    return absl::StrCat(*number);
  }
  if (const auto* text = std::get_if<absl::string_view>(&value)) {
    return Quote(*text);
  }
  return FormatSizes(std::get<IntList>(value));
}

std::string Describe(const AttrSpec& spec) {
  if (!spec.choices.empty()) {
    return absl::StrCat("one of '", absl::StrJoin(spec.choices, "', '"), "'");
  }
  if (spec.type == AttrType::kDType) {
    return absl::StrCat("one of ", AllDTypeNames());
  }
  return absl::StrCat("a value of type ", AttrTypeName(spec.type),
                      spec.type == AttrType::kInts   ? ", such as [0] or [0, 1]"
                      : spec.type == AttrType::kBool ? ": true or false"
                                                     : "");
}

absl::Status UnknownAttr(absl::string_view op, const AttrSpecs& specs,
                         absl::string_view name) {
  const auto append_name = [](std::string* out, const AttrSpec& spec) {
    absl::StrAppend(out, spec.name);
  };
  return Invalid("attrs: got ", Quote(name), ", but ", op, " takes ",
                 specs.empty() ? "no attributes"
                               : absl::StrJoin(specs, ", ", append_name));
}

}  // namespace

std::optional<int64_t> ToInteger(double number) {
  if (!std::isfinite(number)) return std::nullopt;
  if (number >= 0x1p63) return std::numeric_limits<int64_t>::max();
  if (number <= -0x1p63) return std::numeric_limits<int64_t>::min();
  const auto integer = static_cast<int64_t>(number);
  if (static_cast<double>(integer) != number) return std::nullopt;
  return integer;
}

absl::string_view AttrTypeName(AttrType type) {
  constexpr absl::string_view kNames[] = {"bool", "int",   "float",
                                          "str",  "dtype", "int[]"};
  return kNames[static_cast<int>(type)];
}

AttrSpec AttrSpec::Or(absl::string_view second_spelling) && {
  alias = second_spelling;
  return std::move(*this);
}

AttrSpec AttrSpec::OneOf(std::initializer_list<absl::string_view> allowed) && {
  choices = allowed;
  return std::move(*this);
}

AttrSpec Bool(absl::string_view name, std::optional<bool> preset) {
  return Declare<bool>(name, AttrType::kBool, preset);
}

AttrSpec Int(absl::string_view name, std::optional<int64_t> preset) {
  return Declare<double>(name, AttrType::kInt, preset);
}

AttrSpec Float(absl::string_view name, std::optional<double> preset) {
  return Declare<double>(name, AttrType::kFloat, preset);
}

AttrSpec Scalar(absl::string_view name, std::optional<double> preset) {
  AttrSpec spec = Float(name, preset);
  spec.is_scalar = true;
  return spec;
}

AttrSpec Str(absl::string_view name, const char* preset) {
  return DeclareText(name, AttrType::kStr, preset);
}

AttrSpec Type(absl::string_view name, const char* preset) {
  return DeclareText(name, AttrType::kDType, preset);
}

AttrSpec Ints(absl::string_view name) {
  return {.name = name, .type = AttrType::kInts};
}

AttrSpec Ints(absl::string_view name, std::initializer_list<int64_t> preset) {
  return {
      .name = name, .type = AttrType::kInts, .default_value = IntList(preset)};
}

absl::Status Attrs::Bind(absl::string_view op, const AttrSpecs& specs,
                         absl::Span<const Attr> given) {
  for (const AttrSpec& spec : specs) bound_.push_back({&spec, nullptr});
  for (const Attr& attr : given) {
    const auto slot =
        std::find_if(bound_.begin(), bound_.end(), [&](const Bound& bound) {
          return attr.name == bound.spec->name ||
                 (attr.name == bound.spec->alias && !attr.name.empty());
        });
    if (slot == bound_.end()) return UnknownAttr(op, specs, attr.name);
    if (slot->value != nullptr) {
      return Invalid("attrs: got both ", slot->spec->name, " and ",
                     slot->spec->alias, ", but they are one attribute");
    }
    if (!Fits(*slot->spec, attr.value)) {
      return Invalid("attrs.", attr.name, ": got ", Describe(attr.value),
                     ", but ", op, " needs ", Describe(*slot->spec));
    }
    slot->value = &attr.value;
  }
  for (auto& [spec, value] : bound_) {
    if (value != nullptr) continue;
    if (!spec->default_value.has_value()) {
      return Invalid("attrs.", spec->name, ": got nothing, but ", op, " needs ",
                     Describe(*spec));
    }
    value = &*spec->default_value;
  }
  return absl::OkStatus();
}

void Attrs::AddDefaults(const AttrSpecs& specs) {
  for (const AttrSpec& spec : specs) {
    if (spec.default_value) bound_.push_back({&spec, &*spec.default_value});
  }
}

const AttrValue* Attrs::Find(absl::string_view name) const {
  for (const Bound& bound : bound_) {
    if (bound.spec->name == name) return bound.value;
  }
  return nullptr;
}

const AttrValue& Attrs::Get(absl::string_view name) const {
  const AttrValue* value = Find(name);
  if (value == nullptr) std::abort();
  return *value;
}

bool Attrs::Bool(absl::string_view name) const {
  return std::get<bool>(Get(name));
}

int64_t Attrs::Int(absl::string_view name) const {
  return ToInteger(std::get<double>(Get(name))).value();
}

double Attrs::Float(absl::string_view name) const {
  const AttrValue& value = Get(name);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? 1 : 0;
  if (const auto* text = std::get_if<absl::string_view>(&value)) {
    if (*text == "nan") return std::numeric_limits<double>::quiet_NaN();
    return *text == "inf" ? HUGE_VAL : -HUGE_VAL;
  }
  return std::get<double>(value);
}

absl::string_view Attrs::Str(absl::string_view name) const {
  return std::get<absl::string_view>(Get(name));
}

std::optional<DType> Attrs::Type(absl::string_view name) const {
  return ParseDType(DTypeText(Get(name)));
}

absl::Span<const int64_t> Attrs::Ints(absl::string_view name) const {
  return std::get<IntList>(Get(name));
}

}  // namespace shardplan
