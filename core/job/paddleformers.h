// PaddleFormers 1.2.0 on Paddle 3.3.1. trainers.h has the contracts.
#ifndef SHARDPLAN_CORE_JOB_PADDLEFORMERS_H_
#define SHARDPLAN_CORE_JOB_PADDLEFORMERS_H_

#include <optional>
#include <string>
#include <vector>

#include "core/job/job.h"

namespace shardplan {

// Whether it leaves this model's layers to another package, PaddleFleet.
bool BuiltByPaddleFleet(const Transformer& model);

std::vector<int> PaddleFormersStageLayers(const Job& job, const Layout& layout);

std::optional<std::string> WhyPaddleFormersCannotRun(const Job& job,
                                                     const Layout& layout);

// A YAML file for `paddleformers-cli train`.
std::string PaddleFormersConfig(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_PADDLEFORMERS_H_
