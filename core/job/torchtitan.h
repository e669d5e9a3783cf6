// torchtitan 0.4.0. trainers.h has the contracts.
#ifndef SHARDPLAN_CORE_JOB_TORCHTITAN_H_
#define SHARDPLAN_CORE_JOB_TORCHTITAN_H_

#include <optional>
#include <string>

#include "core/job/job.h"

namespace shardplan {

std::optional<std::string> WhyTorchtitanCannotRun(const Job& job,
                                                  const Layout& layout);

// A Python module with a recipe.
std::string TorchtitanConfig(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_TORCHTITAN_H_
