#include "core/job/torchtitan.h"

#include "absl/strings/str_cat.h"

namespace shardplan {

std::optional<std::string> WhyTorchtitanCannotRun(const Job& job,
                                                  const Layout& layout) {
  if (layout.zero == 1) return "torchtitan has no ZeRO-1.";
  if (job.model.tied_head && layout.pipeline > 1) {
    return "torchtitan has no pipelines for a model with a tied head.";
  }
  return std::nullopt;
}

std::string TorchtitanConfig(const Job& /*job*/, const Layout& layout) {
  return absl::StrCat("tensor_parallel_degree=", layout.tensor, "\n");
}

}  // namespace shardplan
