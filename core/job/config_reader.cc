#include "core/job/config_reader.h"

#include <algorithm>
#include <cmath>
#include <type_traits>
#include <variant>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "core/base/errors.h"

namespace shardplan {
namespace {

std::string Describe(const ConfigValue& value) {
  if (const auto* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  if (const auto* number = std::get_if<double>(&value)) {
    return absl::StrFormat("%.15g", *number);
  }
  if (const auto* text = std::get_if<std::string>(&value)) return Quote(*text);
  if (const auto* list = std::get_if<std::vector<ConfigValue>>(&value)) {
    return absl::StrCat("a list of ", list->size());
  }
  return "null";
}

}  // namespace

const ConfigKey* ConfigReader::KeyOf(absl::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &ConfigKey::name);
  return found == keys_.end() ? nullptr : &*found;
}

absl::string_view ConfigReader::Spelling(absl::string_view name) const {
  const ConfigKey* key = KeyOf(name);
  if (key == nullptr || key->spellings.empty()) return name;
  for (const absl::string_view spelling : key->spellings) {
    if (config_.contains(std::string(spelling))) return spelling;
  }
  return key->spellings.back();
}

const ConfigValue& ConfigReader::Value(absl::string_view name) {
  static const auto* const kNull = new ConfigValue();
  const ConfigKey* key = KeyOf(name);
  if (key == nullptr) return *kNull;
  const std::string spelling(Spelling(name));
  if (config_.contains(spelling + ".")) {
    Fail(Invalid("model.", spelling,
                 ": got an object, but it is a plain value or a list"));
  }
  const auto found = config_.find(spelling);
  return found == config_.end() ? key->default_value : found->second;
}

bool ConfigReader::IsNull(absl::string_view name) {
  return std::holds_alternative<std::monostate>(Value(name));
}

bool ConfigReader::HasObject(absl::string_view name) const {
  const std::string prefix = absl::StrCat(name, ".");
  const auto first = config_.upper_bound(prefix);
  return first != config_.end() && absl::StartsWith(first->first, prefix);
}

int64_t ConfigReader::Integer(absl::string_view name, int64_t least,
                              int64_t most) {
  const auto* number = std::get_if<double>(&Value(name));
  if (number != nullptr && *number == std::floor(*number) &&
      *number >= static_cast<double>(least) &&
      *number <= static_cast<double>(most)) {
    return static_cast<int64_t>(*number);
  }
  Refuse(name, absl::StrCat("it is an integer from ", least, " to ", most));
  return least;
}

double ConfigReader::Number(absl::string_view name, double most) {
  if (IsNull(name)) return 0;
  const auto* number = std::get_if<double>(&Value(name));
  if (number != nullptr && *number >= 0 && *number <= most) return *number;
  Refuse(name, absl::StrCat("it is a number from 0 to ", most));
  return 0;
}

template <typename T>
T ConfigReader::Scalar(absl::string_view name, absl::string_view expected) {
  if (const auto* value = std::get_if<T>(&Value(name))) return *value;
  const ConfigKey* key = KeyOf(name);
  if (key != nullptr &&
      !(IsNull(name) &&
        std::holds_alternative<std::monostate>(key->default_value))) {
    Refuse(name, expected);
  }
  return T();
}

bool ConfigReader::Flag(absl::string_view name) {
  return Scalar<bool>(name, "it is true or false");
}

std::string ConfigReader::Text(absl::string_view name) {
  return Scalar<std::string>(name, "it is a string");
}

template <typename T>
std::vector<T> ConfigReader::List(absl::string_view name) {
  std::vector<T> list;
  for (const ConfigValue& element :
       Scalar<std::vector<ConfigValue>>(name, "it is a list")) {
    if (!std::holds_alternative<T>(element)) {
      Fail(Invalid("model.", Indexed(Spelling(name), list.size()), ": got ",
                   Describe(element), ", but it is a ",
                   std::is_same_v<T, double> ? "number" : "string"));
      return {};
    }
    list.push_back(std::get<T>(element));
  }
  return list;
}
template std::vector<double> ConfigReader::List(absl::string_view);
template std::vector<std::string> ConfigReader::List(absl::string_view);

void ConfigReader::Refuse(absl::string_view name, absl::string_view why) {
  const absl::string_view spelling = Spelling(name);
  Fail(Invalid("model.", spelling, ": got ",
               config_.contains(std::string(spelling))
                   ? ""
                   : "nothing, which stands for ",
               Describe(Value(name)), ", but ", why));
}

}  // namespace shardplan
