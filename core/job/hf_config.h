// Reads a Hugging Face config.json as transformers does.
#ifndef SHARDPLAN_CORE_JOB_HF_CONFIG_H_
#define SHARDPLAN_CORE_JOB_HF_CONFIG_H_

#include <map>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job/transformer.h"

namespace shardplan {

// A JSON value that is no object. std::monostate is null.
struct ConfigValue : std::variant<std::monostate, bool, double, std::string,
                                  std::vector<ConfigValue>> {
  using variant::variant;
};

// The keys within an object follow its own and a dot, as in
// "rope_parameters.partial_rotary_factor". The object itself is a null, under
// its key and a dot.
using HfConfig = std::map<std::string, ConfigValue, std::less<>>;

// Errors are about "model.<key>".
absl::StatusOr<Transformer> ReadHfConfig(const HfConfig& config);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_HF_CONFIG_H_
