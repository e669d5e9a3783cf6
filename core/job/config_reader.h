// Typed reads of a config's keys, with one model type's defaults.
#ifndef SHARDPLAN_CORE_JOB_CONFIG_READER_H_
#define SHARDPLAN_CORE_JOB_CONFIG_READER_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/job/hf_config.h"

namespace shardplan {

// A key that a model type reads.
struct ConfigKey {
  absl::string_view name;
  ConfigValue default_value;
  // How configs spell it, if not as `name`. The first that is present counts.
  std::vector<absl::string_view> spellings;
};

// A key that is not among `keys` reads as null, whatever the config says. A bad
// value reads as some harmless one, and `status` keeps the first error.
class ConfigReader {
 public:
  // If two `keys` have one name, the first counts.
  ConfigReader(const HfConfig& config, std::vector<ConfigKey> keys)
      : config_(config), keys_(std::move(keys)) {}

  // Whether the type reads the key at all.
  bool Knows(absl::string_view name) const { return KeyOf(name) != nullptr; }
  bool IsNull(absl::string_view name);
  // Whether the config has an object of this name, which is not empty.
  bool HasObject(absl::string_view name) const;

  int64_t Integer(absl::string_view name, int64_t least, int64_t most);
  // Null is 0.
  double Number(absl::string_view name, double most);
  // Null is false, if that is the default.
  bool Flag(absl::string_view name);
  // Null is empty, if that is the default.
  std::string Text(absl::string_view name);
  // Null is empty. T is double or std::string.
  template <typename T>
  std::vector<T> List(absl::string_view name);

  // As the config has it.
  absl::string_view Spelling(absl::string_view name) const;
  // Fails with "model.<key>: got <value>, but <why>".
  void Refuse(absl::string_view name, absl::string_view why);
  void Fail(const absl::Status& error) { status_.Update(error); }
  const absl::Status& status() const { return status_; }

 private:
  const ConfigKey* KeyOf(absl::string_view name) const;
  const ConfigValue& Value(absl::string_view name);
  template <typename T>
  T Scalar(absl::string_view name, absl::string_view expected);

  const HfConfig& config_;
  const std::vector<ConfigKey> keys_;
  absl::Status status_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CONFIG_READER_H_
