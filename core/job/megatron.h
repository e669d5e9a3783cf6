// Megatron-LM, as megatron-core 0.21.0 has it. trainers.h has the contracts.
#ifndef SHARDPLAN_CORE_JOB_MEGATRON_H_
#define SHARDPLAN_CORE_JOB_MEGATRON_H_

#include <optional>
#include <string>

#include "core/job/job.h"

namespace shardplan {

std::optional<std::string> WhyMegatronCannotRun(const Job& job,
                                                const Layout& layout);

// Comments, and then lines of flags for pretrain_gpt.py.
std::string MegatronConfig(const Job& job, const Layout& layout);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_MEGATRON_H_
