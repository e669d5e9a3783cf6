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
#include "client/cli/status_macros.h"
#include "client/cli/terminal.h"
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

// `path` is empty, or like ".inputs[0].shape".
absl::Status FieldError(absl::string_view path, absl::string_view message) {
  return path.empty() ? absl::InvalidArgumentError(message)
                      : InputError(path.substr(1), message);
}

std::string FieldNames(const Descriptor& type) {
  std::string names;
  for (int i = 0; i < type.field_count(); ++i) {
    absl::StrAppend(&names, i == 0 ? "" : ", ", type.field(i)->name());
  }
  return names;
}

std::string DescribeElement(const FieldDescriptor& field) {
  const Descriptor* type = field.message_type();
  return type == nullptr
             ? absl::StrCat("one ", field.type_name())
             : absl::StrCat("an object with any of {", FieldNames(*type), "}");
}

// Finds, in JSON read without a schema, what reading it with one would alter.
class MisreadFinder {
 public:
  explicit MisreadFinder(absl::string_view text) : text_(text) {}

  absl::Status CheckMessage(const Value& value, const Descriptor& type,
                            const std::string& path) {
    if (type.file() == Value::descriptor()->file()) {
      return CheckFreeForm(value, path);
    }
    std::set<const FieldDescriptor*> seen;
    for (const auto& [key, member] : value.struct_value().fields()) {
      const FieldDescriptor* field = type.FindFieldByName(key);
      if (field == nullptr) field = type.FindFieldByCamelcaseName(key);
      if (field == nullptr) {
        return FieldError(
            path, absl::StrCat("got the field '", key,
                               "', but expected any of ", FieldNames(type)));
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
  absl::Status CheckField(const Value& value, const FieldDescriptor& field,
                          const std::string& path) {
    const Descriptor* type = field.is_map() ? nullptr : field.message_type();
    if (!value.has_list_value()) {
      return type ? CheckMessage(value, *type, path) : absl::OkStatus();
    }
    if (!field.is_repeated() || field.is_map()) {
      return FieldError(path, "expected one value, got a list");
    }
    for (int i = 0; i < value.list_value().values_size(); ++i) {
      const Value& element = value.list_value().values(i);
      const bool misread = element.has_list_value() || element.has_null_value();
      if (!misread && type == nullptr) continue;
      const std::string element_path = absl::StrCat(path, "[", i, "]");
      if (misread) {
        return FieldError(
            element_path,
            absl::StrCat("expected ", DescribeElement(field), ", got ",
                         element.has_list_value() ? "a list" : "null"));
      }
      RETURN_IF_ERROR(CheckMessage(element, *type, element_path));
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
  std::optional<std::map<double, int64_t>> rounded_;
};

// Protobuf reports a syntax error as a reason, an excerpt and a caret line,
// without a position: finding the excerpt in `text` recovers it.
absl::Status Locate(absl::string_view report, absl::string_view text,
                    absl::FunctionRef<std::string(size_t)> where) {
  const size_t reason_end = report.find('\n');
  const size_t excerpt_end = report.rfind('\n');
  if (!absl::EndsWith(report, "^") || reason_end == excerpt_end) {
    // A wrong value, after its path. That of the outermost message is empty.
    return InputError(where(0), absl::StripPrefix(report, ": "));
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
bool NestsTooDeeply(absl::string_view text) {
  constexpr int kMaxDepth = 100;
  int depth = 0;
  char quote = 0;  // Of the open string. Protobuf takes either kind.
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote != 0) {
      if (c == '\\') ++i;
      if (c == quote) quote = 0;
      continue;
    }
    if (c == '"' || c == '\'') quote = c;
    if (c == ']') --depth;
    if (c == '[' && ++depth > kMaxDepth) return true;
  }
  return false;
}

absl::Status CheckMisreads(absl::string_view text,
                           absl::FunctionRef<std::string(size_t)> where,
                           const Descriptor& type) {
  google::protobuf::Arena arena;
  Value& untyped = *google::protobuf::Arena::CreateMessage<Value>(&arena);
  RETURN_IF_ERROR(ParseLeniently(text, where, untyped));
  if (&type != Value::descriptor() && !untyped.has_struct_value()) {
    return InputError(where(0),
                      "expected a JSON object; write several requests one per "
                      "line, not as a list");
  }
  const absl::Status misread =
      MisreadFinder(text).CheckMessage(untyped, type, "");
  return misread.ok() ? misread : At(where(0), misread);
}

}  // namespace

absl::Status ParseJson(absl::string_view text,
                       absl::FunctionRef<std::string(size_t offset)> where,
                       google::protobuf::Message& message) {
  if (NestsTooDeeply(text))
    return InputError(where(0), "lists nest too deeply");
  const Descriptor& type = *message.GetDescriptor();
  // A whole model takes seconds to read, so its two readings run side by side.
  constexpr size_t kBytesWorthAThread = 1 << 18;
  std::future<absl::Status> parsed =
      std::async(text.size() < kBytesWorthAThread ? std::launch::deferred
                                                  : std::launch::async,
                 [&] { return ParseLeniently(text, where, message); });
  RETURN_IF_ERROR(CheckMisreads(text, where, type));
  return parsed.get();
}

bool IsJsonObject(absl::string_view text) {
  Value value;
  return !NestsTooDeeply(text) &&
         JsonStringToMessage({text.data(), text.size()}, &value).ok() &&
         value.has_struct_value();
}

std::string ToJson(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.preserve_proto_field_names = true;
  std::string json;
  // Fails only for an Any of unknown type, which the schema does not use.
  google::protobuf::util::MessageToJsonString(message, &json, options);
  return json;
}

}  // namespace shardplan::cli
