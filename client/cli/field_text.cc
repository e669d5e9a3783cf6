#include "client/cli/field_text.h"

#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/json.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"
#include "google/protobuf/descriptor.h"

namespace shardplan::cli {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

absl::Status Mismatch(absl::string_view text, absl::string_view expected) {
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text, "', but expected ", expected));
}

template <typename Integer>
absl::StatusOr<Integer> ParseInteger(absl::string_view text) {
  Integer number = 0;
  if (absl::SimpleAtoi(text, &number)) return number;
  return Mismatch(text, absl::StrCat("a whole number, up to ",
                                     std::numeric_limits<Integer>::max()));
}

absl::StatusOr<double> ParseNumber(absl::string_view text) {
  double number = 0;
  if (absl::SimpleAtod(text, &number)) return number;
  return Mismatch(text, "a number");
}

absl::StatusOr<bool> ParseSwitch(absl::string_view text) {
  bool value = false;
  if (absl::SimpleAtob(text, &value)) return value;
  return Mismatch(text, "true or false");
}

// The first value of an enum stands for none.
absl::StatusOr<int> ParseEnum(absl::string_view text,
                              const google::protobuf::EnumDescriptor& type) {
  std::vector<std::string> names;
  for (int i = 1; i < type.value_count(); ++i) {
    names.push_back(absl::AsciiStrToLower(type.value(i)->name()));
    if (absl::EqualsIgnoreCase(text, names.back())) {
      return type.value(i)->number();
    }
  }
  return Mismatch(text, "one of " + absl::StrJoin(names, ", "));
}

absl::Status SetMembers(absl::string_view text, Message& message) {
  std::vector<std::pair<std::string, std::string>> members;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    if (absl::StrContains(item, '=')) {
      members.emplace_back(absl::StrSplit(item, absl::MaxSplits('=', 1)));
    } else if (members.empty()) {
      return Mismatch(text, "NAME=VALUE,NAME=VALUE,...");
    } else {
      absl::StrAppend(&members.back().second, ",", item);
    }
  }
  for (const auto& [typed, value] : members) {
    const std::string name =
        absl::StrReplaceAll(typed, {{"-", "_"}, {" ", ""}});
    if (message.GetDescriptor()->FindFieldByName(name) == nullptr) {
      return Mismatch(typed, "one of " + FieldNames(*message.GetDescriptor()));
    }
    const absl::Status status = SetField(name, value, message);
    if (!status.ok()) return At(name, status);
  }
  return absl::OkStatus();
}

absl::Status Set(const FieldDescriptor* field, absl::string_view text,
                 Message& message) {
  using google::protobuf::Reflection;
  const Reflection& fields = *message.GetReflection();
  const auto put = [&](auto setter, const auto& parsed) {
    if (parsed.ok()) (fields.*setter)(&message, field, *parsed);
    return parsed.status();
  };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      if (!field->is_repeated()) {
        return put(&Reflection::SetInt32, ParseInteger<int32_t>(text));
      }
      fields.ClearField(&message, field);
      for (const absl::string_view item : absl::StrSplit(text, ',')) {
        RETURN_IF_ERROR(
            put(&Reflection::AddInt32, ParseInteger<int32_t>(item)));
      }
      return absl::OkStatus();
    case FieldDescriptor::CPPTYPE_INT64:
      return put(&Reflection::SetInt64, ParseInteger<int64_t>(text));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return put(&Reflection::SetDouble,
                 absl::EndsWith(field->name(), "_seconds") ? ParseSeconds(text)
                                                           : ParseNumber(text));
    case FieldDescriptor::CPPTYPE_BOOL:
      return put(&Reflection::SetBool, ParseSwitch(text));
    case FieldDescriptor::CPPTYPE_ENUM:
      return put(&Reflection::SetEnumValue,
                 ParseEnum(text, *field->enum_type()));
    case FieldDescriptor::CPPTYPE_STRING:
      fields.SetString(&message, field, std::string{text});
      return absl::OkStatus();
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return SetMembers(text, *fields.MutableMessage(&message, field));
    default:
      return absl::UnimplementedError("no text can set this field");
  }
}

}  // namespace

absl::Status SetField(absl::string_view path, absl::string_view text,
                      Message& message) {
  const auto [name, rest] = std::pair<std::string, absl::string_view>(
      absl::StrSplit(path, absl::MaxSplits('.', 1)));
  const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(name);
  if (rest.empty()) return Set(field, text, message);
  return SetField(rest, text,
                  *message.GetReflection()->MutableMessage(&message, field));
}

}  // namespace shardplan::cli
