#include "client/cli/summary_text.h"

#include "absl/strings/str_cat.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {

std::vector<std::pair<const char*, v1::Cost>> TimeByKind(
    const v1::PlanSummary::Time& time) {
  std::vector<std::pair<const char*, v1::Cost>> kinds = {
      {"forward kernels", time.forward()},
      {"backward kernels", time.backward()},
      {"recomputation", time.recomputation()},
      {"optimizer", time.optimizer()},
      {"resharding weights", time.weights()},
      {"resharding gradients", time.gradients()},
      {"resharding activations", time.activations()},
      {"sending to other stages", time.sends()}};
  std::erase_if(kinds, [](auto& kind) { return kind.second.seconds() == 0; });
  return kinds;
}

std::vector<std::pair<const char*, int64_t>> MemoryByKind(
    const v1::PlanSummary::Memory& memory) {
  return {{"weights", memory.weights_bytes()},
          {"gradients", memory.gradients_bytes()},
          {"optimizer state", memory.optimizer_state_bytes()},
          {"activations", memory.activations_bytes()},
          {"copies", memory.copies_bytes()},
          {"buffers", memory.buffers_bytes()}};
}

std::string Section(absl::string_view title, absl::string_view body) {
  return body.empty() ? "" : absl::StrCat("\n", Printable(title), "\n", body);
}

}  // namespace shardplan::cli
