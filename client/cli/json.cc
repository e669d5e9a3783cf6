#include "client/cli/json.h"

#include <cmath>
#include <cstdint>
#include <future>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/json_position.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/struct.pb.h"
#include "google/protobuf/util/json_util.h"

namespace shardplan::cli {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Value;
using google::protobuf::util::JsonStringToMessage;

absl::Status InputError(absl::string_view where, absl::string_view message) {
  return At(where, absl::InvalidArgumentError(message));
}

// Of a message's fields or an enum's values.
template <typename Nth>
std::string Names(int count, Nth nth) {
  std::string names;
  for (int i = 0; i < count; ++i) {
    absl::StrAppend(&names, i == 0 ? "" : ", ", nth(i)->name());
  }
  return names;
}

bool IsFreeForm(const Descriptor& type) {
  return type.file() == Value::descriptor()->file();
}

std::string DescribeElement(const FieldDescriptor& field) {
  if (const auto* type = field.enum_type()) {
    return "one of " +
           Names(type->value_count(), [&](int i) { return type->value(i); });
  }
  if (const Descriptor* type = field.message_type()) {
    if (field.is_map() || IsFreeForm(*type)) return "an object";
    return absl::StrCat("an object with any of {", FieldNames(*type), "}");
  }
  if (field.type() == FieldDescriptor::TYPE_BOOL) return "true or false";
  if (field.type() == FieldDescriptor::TYPE_DOUBLE) {
    return "a number without a unit";
  }
  return absl::StrCat("one ", field.type_name());
}

std::string Describe(const Value& value) {
  if (value.has_list_value()) return "a list";
  if (value.has_struct_value()) return "an object";
  constexpr size_t kMaxBytes = 60;
  const std::string json = ToJson(value);
  return json.size() > kMaxBytes ? json.substr(0, kMaxBytes) + "..." : json;
}

bool IsIntegerBelow(const Value& value, double bound) {
  double number = value.number_value();
  return (value.has_number_value() ||
          absl::SimpleAtod(value.string_value(), &number)) &&
         number == std::trunc(number) && -bound <= number && number < bound;
}

// Whether `value` can be one element of `field`.
bool Fits(const Value& value, const FieldDescriptor& field) {
  const std::string& text = value.string_value();
  double number = 0;
  bool flag = false;
  int64_t integer = 0;
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return value.has_struct_value();
    case FieldDescriptor::CPPTYPE_STRING:
      return value.has_string_value();
    case FieldDescriptor::CPPTYPE_BOOL:
      return value.has_bool_value() || absl::SimpleAtob(text, &flag);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return value.has_number_value() || absl::SimpleAtod(text, &number);
    case FieldDescriptor::CPPTYPE_INT64:
      return IsIntegerBelow(value, 0x1p63) || absl::SimpleAtoi(text, &integer);
    case FieldDescriptor::CPPTYPE_ENUM:
      return IsIntegerBelow(value, 0x1p31) ||
             field.enum_type()->FindValueByName(text) != nullptr;
    default:
      return IsIntegerBelow(value, 0x1p31);
  }
}

// Finds, in JSON read without a schema, what reading it with one would alter.
// Where that reading was refused, it also finds the value of a wrong type,
// which Protobuf reports without saying what is valid.
class FaultFinder {
 public:
  FaultFinder(absl::string_view text,
              absl::FunctionRef<std::string(size_t)> where, bool was_refused)
      : text_(text), where_(where), was_refused_(was_refused) {}

  // `path` is empty, or like ".inputs[0].shape".
  absl::Status CheckMessage(const Value& value, const Descriptor& type,
                            const std::string& path) {
    if (IsFreeForm(type)) return CheckFreeForm(value, path);
    std::set<const FieldDescriptor*> seen;
    for (const auto& [key, member] : value.struct_value().fields()) {
      const FieldDescriptor* field = type.FindFieldByName(key);
      if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
      if (field == nullptr) {
        return FieldError(
            path,
            absl::StrCat("got the field '", key, "', but expected any of ",
                         FieldNames(type)),
            key);
      }
      const std::string field_path = absl::StrCat(path, ".", field->name());
      if (!seen.insert(field).second) {
        return FieldError(field_path, "given twice, in two spellings");
      }
      RETURN_IF_ERROR(CheckField(member, *field, field_path));
    }
    return absl::OkStatus();
  }

 private:
  // Points at `path`, or at its member `key`.
  absl::Status FieldError(absl::string_view path, absl::string_view message,
                          absl::string_view key = "") const {
    return At(where_(OffsetOfField(text_, absl::StrCat(path, ".", key))),
              path.empty() ? absl::InvalidArgumentError(message)
                           : InputError(path.substr(1), message));
  }

  absl::Status CheckField(const Value& value, const FieldDescriptor& field,
                          const std::string& path) {
    if (value.has_null_value()) return absl::OkStatus();
    if (!value.has_list_value() || !field.is_repeated() || field.is_map()) {
      return CheckElement(value, field, path);
    }
    for (int i = 0; i < value.list_value().values_size(); ++i) {
      RETURN_IF_ERROR(CheckElement(value.list_value().values(i), field,
                                   absl::StrCat(path, "[", i, "]")));
    }
    return absl::OkStatus();
  }

  absl::Status CheckElement(const Value& value, const FieldDescriptor& field,
                            const std::string& path) {
    if (value.has_list_value() || value.has_null_value() ||
        (was_refused_ && !Fits(value, field))) {
      return FieldError(path, absl::StrCat("expected ", DescribeElement(field),
                                           ", got ", Describe(value)));
    }
    const Descriptor* type = field.message_type();
    if (type == nullptr) return absl::OkStatus();
    if (!field.is_map()) return CheckMessage(value, *type, path);
    for (const auto& [key, member] : value.struct_value().fields()) {
      RETURN_IF_ERROR(CheckElement(member, *type->map_value(),
                                   absl::StrCat(path, ".", key)));
    }
    return absl::OkStatus();
  }

  // A Struct takes any nesting, but holds every number as a double.
  absl::Status CheckFreeForm(const Value& value, const std::string& path) {
    for (const auto& [key, member] : value.struct_value().fields()) {
      RETURN_IF_ERROR(CheckFreeForm(member, absl::StrCat(path, ".", key)));
    }
    for (const Value& element : value.list_value().values()) {
      RETURN_IF_ERROR(CheckFreeForm(element, path));
    }
    if (std::abs(value.number_value()) < 0x1p53) return absl::OkStatus();
    if (!rounded_) rounded_ = RoundedIntegers();
    const auto found = rounded_->find(value.number_value());
    if (found == rounded_->end()) return absl::OkStatus();
    return FieldError(
        path, absl::StrCat(found->second,
                           " would be rounded: attributes are doubles, which "
                           "hold every integer only up to 2^53"));
  }

  // The integers of the text that are not doubles, by what they round to. The
  // largest are left out: they mean "to the end", and the server saturates.
  std::map<double, int64_t> RoundedIntegers() const {
    std::map<double, int64_t> rounded;
    for (const absl::string_view token :
         absl::StrSplit(text_, absl::ByAnyChar("[]{},:"))) {
      int64_t integer = 0;
      if (!absl::SimpleAtoi(token, &integer)) continue;
      const auto nearest = static_cast<double>(integer);
      if (std::abs(nearest) < 0x1p63 &&
          static_cast<int64_t>(nearest) != integer) {
        rounded[nearest] = integer;
      }
    }
    return rounded;
  }

  absl::string_view text_;
  absl::FunctionRef<std::string(size_t)> where_;
  bool was_refused_;
  std::optional<std::map<double, int64_t>> rounded_;
};

// Protobuf reports a syntax error as a reason, an excerpt and a caret line,
// without a position: finding the excerpt in `text` recovers it.
absl::Status Locate(absl::string_view report, absl::string_view text,
                    absl::FunctionRef<std::string(size_t)> where) {
  if (const size_t key = report.find("Repeated map key"); key != report.npos) {
    return InputError(where(OffsetOfRepeatedKey(text)), report.substr(key));
  }
  const size_t reason_end = report.find('\n');
  const size_t excerpt_end = report.rfind('\n');
  if (!absl::EndsWith(report, "^") || reason_end == excerpt_end) {
    // A wrong value, after its path. That of the outermost message is empty.
    return InputError(where(OffsetOfField(text, report)),
                      absl::StripPrefix(report, ": "));
  }
  const absl::string_view excerpt =
      report.substr(reason_end + 1, excerpt_end - reason_end - 1);
  const size_t caret = report.size() - excerpt_end - 2;
  const size_t start = absl::EndsWith(text, excerpt)
                           ? text.size() - excerpt.size()
                           : text.find(excerpt);

  absl::string_view reason =
      absl::StripSuffix(report.substr(0, reason_end), ".");
  if (absl::StartsWith(reason, "Parsing terminated before end")) {
    reason = "Expected the end (write several requests one per line)";
  }
  absl::string_view found = absl::ClippedSubstr(excerpt, caret);
  found = found.substr(0, found.find_first_of("\r\n"));
  return InputError(where(start == text.npos ? 0 : start + caret),
                    found.empty() ? std::string{reason}
                                  : absl::StrCat(reason, ", at '", found, "'"));
}

absl::Status ParseLeniently(absl::string_view text,
                            absl::FunctionRef<std::string(size_t)> where,
                            google::protobuf::Message& message) {
  const auto status = JsonStringToMessage({text.data(), text.size()}, &message);
  if (status.ok()) return absl::OkStatus();
  return Locate(status.message().ToString(), text, where);
}

// Protobuf refuses deep lists too, but only after time quadratic in the depth.
constexpr int kMaxListDepth = 100;

std::string Print(const google::protobuf::Message& message,
                  bool with_defaults) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  options.always_print_primitive_fields = with_defaults;
  std::string json;
  // Fails only for an Any of unknown type, which the schema does not use.
  google::protobuf::util::MessageToJsonString(message, &json, options);
  return json;
}

}  // namespace

absl::Status ParseJson(absl::string_view text,
                       absl::FunctionRef<std::string(size_t offset)> where,
                       google::protobuf::Message& message) {
  if (const auto offset = OffsetOfDeepList(text, kMaxListDepth)) {
    return InputError(where(*offset), "lists nest too deeply");
  }
  const Descriptor& type = *message.GetDescriptor();
  // A whole model takes seconds to read, so its two readings run side by side.
  constexpr size_t kBytesWorthAThread = 1 << 18;
  std::future<absl::Status> typed =
      std::async(text.size() < kBytesWorthAThread ? std::launch::deferred
                                                  : std::launch::async,
                 [&] { return ParseLeniently(text, where, message); });
  google::protobuf::Arena arena;
  Value& untyped = *google::protobuf::Arena::CreateMessage<Value>(&arena);
  RETURN_IF_ERROR(ParseLeniently(text, where, untyped));
  if (&type != Value::descriptor() && !untyped.has_struct_value()) {
    return InputError(where(0),
                      "expected a JSON object; write several requests one per "
                      "line, not as a list");
  }
  absl::Status parsed = typed.get();
  RETURN_IF_ERROR(FaultFinder(text, where, /*was_refused=*/!parsed.ok())
                      .CheckMessage(untyped, type, ""));
  return parsed;
}

std::string FieldNames(const Descriptor& type) {
  return Names(type.field_count(), [&](int i) { return type.field(i); });
}

bool IsJsonObject(absl::string_view text) {
  Value value;
  return !OffsetOfDeepList(text, kMaxListDepth) &&
         JsonStringToMessage({text.data(), text.size()}, &value).ok() &&
         value.has_struct_value();
}

std::string ToJson(const google::protobuf::Message& message) {
  return Print(message, /*with_defaults=*/false);
}

std::string ToFullJson(const google::protobuf::Message& message) {
  return Print(message, /*with_defaults=*/true);
}

}  // namespace shardplan::cli
