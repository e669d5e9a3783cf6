// A model as Python that builds torchtitan's config of it.
#ifndef SHARDPLAN_CORE_JOB_TORCHTITAN_MODEL_H_
#define SHARDPLAN_CORE_JOB_TORCHTITAN_MODEL_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/job/job.h"

namespace shardplan {

struct TorchtitanModel {
  std::string imports;
  // Statements of a function, which make `model` from `parallelism`.
  std::string statements;
  std::vector<std::string> lacking;  // What they leave out.
};

// Nothing if torchtitan has no model with such layers. `attention` is one of
// its backends.
std::optional<TorchtitanModel> DescribeToTorchtitan(
    const Job& job, absl::string_view attention);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_TORCHTITAN_MODEL_H_
