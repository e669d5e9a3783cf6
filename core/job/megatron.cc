#include "core/job/megatron.h"

#include "absl/strings/str_cat.h"

namespace shardplan {

std::optional<std::string> WhyMegatronCannotRun(const Job& job,
                                                const Layout& layout) {
  if (job.model.has_experts() && layout.tensor > 1 &&
      !layout.sequence_parallel) {
    return "Megatron-LM trains experts beside tensor parallelism only with "
           "sequence parallelism.";
  }
  return std::nullopt;
}

std::string MegatronConfig(const Job& /*job*/, const Layout& layout) {
  return absl::StrCat("--tensor-model-parallel-size ", layout.tensor,
                      " --pipeline-model-parallel-size ", layout.pipeline,
                      "\n");
}

}  // namespace shardplan
