#include "server/codec/attrs.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <variant>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::Value;

// What Paddle's programs note on their ops, and the attributes that only choose
// a kernel. None bears on a placement or a shape.
constexpr absl::string_view kPassedOver[] = {
    "Scale_out",    "Scale_x",       "Scale_y",          "chunk_id",
    "force_cpu",    "in_dtype",      "mkldnn_data_type", "onednn_data_type",
    "op_callstack", "op_device",     "op_namescope",     "op_role",
    "op_role_var",  "stop_gradient", "struct_name",      "use_cudnn",
    "use_mkldnn",   "use_onednn",    "use_quantizer",    "with_quant_attr"};

std::string Describe(const Value& value) {
  switch (value.kind_case()) {
    case Value::kNumberValue:
      return absl::StrCat(value.number_value());
    case Value::kStringValue:
      return Quote(value.string_value());
    case Value::kBoolValue:
      return value.bool_value() ? "true" : "false";
    case Value::kListValue:
      return "a list";
    case Value::kStructValue:
      return "an object";
    default:
      return "null";
  }
}

absl::Status DecodeValue(absl::string_view name, const Value& message,
                         AttrValue& value) {
  const auto field = [name] {
    return absl::StrCat("attrs[", Quote(name), "]");
  };
  absl::Status known = CheckKnownFields(message);
  if (std::isnan(message.number_value())) {
    value = absl::string_view("nan");  // A plan repeats it, and JSON has none.
  } else if (message.has_number_value()) {
    value = message.number_value();
  } else if (message.has_bool_value()) {
    value = message.bool_value();
  } else if (message.has_string_value()) {
    value = absl::string_view(message.string_value());
  } else if (message.has_list_value()) {
    known.Update(CheckKnownFields(message.list_value()));
    IntList& list = value.emplace<IntList>();
    for (const Value& element : message.list_value().values()) {
      const std::optional<int64_t> integer = ToInteger(element.number_value());
      if (!element.has_number_value() || !integer.has_value()) {
        return Invalid(Indexed(field(), list.size()), ": got ",
                       Describe(element), ", but a list holds integers");
      }
      known.Update(CheckKnownFields(element));
      list.push_back(*integer);
    }
  } else if (known.ok()) {
    return Invalid(field(), ": got ", Describe(message),
                   ", but expected a bool, number, string or list of integers");
  }
  return known.ok() ? known : Within(field(), known);
}

}  // namespace

bool IsSet(const Value& flags) {
  return flags.bool_value() || flags.number_value() != 0 ||
         std::ranges::any_of(flags.list_value().values(), IsSet);
}

absl::Status DecodeAttrs(const google::protobuf::Struct& message,
                         absl::InlinedVector<Attr, 6>& attrs) {
  const absl::Status known = CheckKnownFields(message);
  if (!known.ok()) return Within("attrs", known);
  for (const auto* entry : SortedEntries(message.fields())) {
    if (std::ranges::count(kPassedOver, entry->first) > 0) continue;
    // No rule has this attribute, so each refuses it if it is set.
    if (entry->first == "force_fp32_output" && !IsSet(entry->second)) continue;
    Attr& attr = attrs.emplace_back();
    attr.name = entry->first;
    RETURN_IF_ERROR(DecodeValue(attr.name, entry->second, attr.value));
  }
  return absl::OkStatus();
}

void Encode(const AttrValue& value, Value& message) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    message.set_bool_value(*flag);
  } else if (const auto* number = std::get_if<double>(&value)) {
    message.set_number_value(*number);
  } else if (const auto* text = std::get_if<absl::string_view>(&value)) {
    message.set_string_value(std::string(*text));
  } else {
    auto& list = *message.mutable_list_value();
    for (const int64_t element : std::get<IntList>(value)) {
      list.add_values()->set_number_value(static_cast<double>(element));
    }
  }
}

}  // namespace shardplan::server
