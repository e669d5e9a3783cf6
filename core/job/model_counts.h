// A model's size, counted on its graph.
#ifndef SHARDPLAN_CORE_JOB_MODEL_COUNTS_H_
#define SHARDPLAN_CORE_JOB_MODEL_COUNTS_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/job/job.h"
#include "core/rules/registry.h"

namespace shardplan {

// job.proto explains each field.
struct ModelCounts {
  std::string description;
  int64_t parameters = 0;
  double matmul_flops_per_token = 0;
  double attention_flops_per_token = 0;
};

absl::StatusOr<ModelCounts> CountModel(const Job& job,
                                       const RuleRegistry& rules,
                                       const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_MODEL_COUNTS_H_
