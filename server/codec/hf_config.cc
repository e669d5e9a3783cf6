#include "server/codec/hf_config.h"

#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::Struct;
using ::google::protobuf::Value;

// No key that the core reads is so long. Each key in an object repeats the
// object's, so longer ones are cut to keep memory in proportion to the request.
constexpr size_t kMostKeyBytes = 128;

// Parsing has bounded how deep these two recurse.
absl::Status DecodeObject(const Struct& message, const std::string& prefix,
                          HfConfig& config);

absl::Status DecodeValue(const Value& message, ConfigValue& value) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  if (message.has_bool_value()) value = message.bool_value();
  if (message.has_number_value()) value = message.number_value();
  if (message.has_string_value()) value = message.string_value();
  if (message.has_struct_value()) {
    HfConfig unread;
    return DecodeObject(message.struct_value(), "", unread);
  }
  if (!message.has_list_value()) return absl::OkStatus();
  auto& list = value.emplace<std::vector<ConfigValue>>();
  for (const Value& element : message.list_value().values()) {
    RETURN_IF_ERROR(DecodeValue(element, list.emplace_back()));
  }
  return CheckKnownFields(message.list_value());
}

absl::Status DecodeObject(const Struct& message, const std::string& prefix,
                          HfConfig& config) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  for (const auto* entry : SortedEntries(message.fields())) {
    const auto& [name, value] = *entry;
    // Transformers ignores such a key, which would pass for one in an object.
    const bool poses = prefix.empty() && absl::StrContains(name, ".");
    const std::string key =
        absl::StrCat(poses ? "." : prefix, name).substr(0, kMostKeyBytes);
    absl::Status status = CheckKnownFields(value);
    if (value.has_struct_value()) {
      config[key + "."] = {};
      status.Update(DecodeObject(value.struct_value(), key + ".", config));
    } else {
      status.Update(DecodeValue(value, config[key]));
    }
    if (status.ok()) continue;
    return Within(absl::StrCat("fields[", Quote(name), "]"), status);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<HfConfig> DecodeHfConfig(const Struct& message) {
  HfConfig config;
  const absl::Status status = DecodeObject(message, "", config);
  if (!status.ok()) return Within("model", status);
  return config;
}

}  // namespace shardplan::server
