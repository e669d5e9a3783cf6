#include "server/codec/inference.h"

#include <algorithm>
#include <string>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::RepeatedPtrField;
using ::google::protobuf::Value;

static_assert(static_cast<int>(Duty::kMaskLookup) ==
                  v1::Obligation::MASK_LOOKUP &&
              static_cast<int>(Duty::kLocalShape) == v1::Obligation::Kind_MAX);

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
  if (message.has_number_value()) {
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

// A map's entries by key. Its own order varies from run to run, and the first
// error must not.
template <typename Map>
auto SortedEntries(const Map& map) {
  absl::InlinedVector<const typename Map::value_type*, 8> entries;
  for (const auto& entry : map) entries.push_back(&entry);
  std::sort(entries.begin(), entries.end(),
            [](const auto* a, const auto* b) { return a->first < b->first; });
  return entries;
}

absl::Status DecodeAttrs(const google::protobuf::Struct& message,
                         OpQuery& query) {
  const absl::Status known = CheckKnownFields(message);
  if (!known.ok()) return Within("attrs", known);
  for (const auto* entry : SortedEntries(message.fields())) {
    Attr& attr = query.attrs.emplace_back();
    attr.name = entry->first;
    RETURN_IF_ERROR(DecodeValue(attr.name, entry->second, attr.value));
  }
  return absl::OkStatus();
}

absl::Status DecodeTensors(absl::string_view field,
                           const RepeatedPtrField<v1::TensorSpec>& messages,
                           const ProcessMesh& mesh, TensorSpecs& tensors) {
  if (messages.size() > kMaxOperands.value) {
    return PastLimit(field, messages.size(), "tensors", kMaxOperands);
  }
  for (int i = 0; i < messages.size(); ++i) {
    const absl::Status status =
        Decode(messages[i], mesh, tensors.emplace_back());
    if (!status.ok()) return Within(Indexed(field, i), status);
  }
  return absl::OkStatus();
}

absl::Status AddCustomRule(const v1::CustomRule& message, RuleBook& rules) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  CustomRuleText text = {
      .op = message.op(),
      .signature = message.signature(),
      .whole = {message.whole().begin(), message.whole().end()},
      .summed = {message.summed().begin(), message.summed().end()}};
  for (const auto* entry : SortedEntries(message.sizes())) {
    text.sizes.emplace_back(entry->first, entry->second);
  }
  return rules.AddCustomRule(text);
}

}  // namespace

absl::Status Decode(const v1::InferSpmdRequest& request,
                    const ProcessMesh& mesh, OpQuery& query) {
  using Request = v1::InferSpmdRequest;
  if (!Request::Direction_IsValid(request.direction())) {
    return Invalid("direction: got ", static_cast<int>(request.direction()),
                   ", but this server knows 0 to ",
                   static_cast<int>(Request::Direction_MAX));
  }
  if (request.direction() == Request::REVERSE) {
    query.direction = Direction::kReverse;
  }
  RETURN_IF_ERROR(
      DecodeTensors("inputs", request.inputs(), mesh, query.inputs));
  RETURN_IF_ERROR(
      DecodeTensors("outputs", request.outputs(), mesh, query.outputs));
  return request.has_attrs() ? DecodeAttrs(request.attrs(), query)
                             : absl::OkStatus();
}

absl::Status DecodeCustomRules(const RepeatedPtrField<v1::CustomRule>& messages,
                               RuleBook& rules) {
  for (int i = 0; i < messages.size(); ++i) {
    const absl::Status status = AddCustomRule(messages[i], rules);
    if (!status.ok()) return Within(Indexed("custom_rules", i), status);
  }
  return absl::OkStatus();
}

void Encode(const Answer& answer, v1::InferSpmdResponse& response) {
  for (const TensorSpec& input : answer.inputs) {
    Encode(input, *response.add_inputs());
  }
  for (const TensorSpec& output : answer.outputs) {
    Encode(output, *response.add_outputs());
  }
  for (const auto& [duty, mesh_dims] : answer.obligations) {
    v1::Obligation& obligation = *response.add_obligations();
    obligation.set_kind(static_cast<v1::Obligation::Kind>(duty));
    for (const int mesh_dim : mesh_dims) obligation.add_mesh_dims(mesh_dim);
  }
}

}  // namespace shardplan::server
