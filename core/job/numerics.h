// The keys of a config.json that decide a model's results but not its cost.
#ifndef SHARDPLAN_CORE_JOB_NUMERICS_H_
#define SHARDPLAN_CORE_JOB_NUMERICS_H_

#include "absl/status/status.h"
#include "core/job/hf_config.h"
#include "core/job/transformer.h"

namespace shardplan {

// Completes the `numerics` of a model that was read from `config`. Errors are
// about "model.<key>".
absl::Status ReadNumerics(const HfConfig& config, Transformer& model);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_NUMERICS_H_
