#include "core/search/over_budget.h"

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace shardplan {
namespace {

std::string Shares(const Plan& plan) {
  const Summary::Memory& memory = plan.summary.memory;
  std::array<std::pair<int64_t, absl::string_view>, 6> parts = {{
      {memory.activations_bytes, "activations"},
      {memory.weights_bytes, "weights"},
      {memory.gradients_bytes, "gradients"},
      {memory.optimizer_state_bytes, "optimizer state"},
      {memory.copies_bytes, "resharded copies"},
      {memory.buffers_bytes, "buffers"},
  }};
  absl::c_stable_sort(
      parts, [](const auto& a, const auto& b) { return a.first > b.first; });
  std::vector<std::string> words;
  for (const auto& [bytes, name] : parts) {
    const double percent = 100.0 * static_cast<double>(bytes) /
                           static_cast<double>(plan.peak_memory_bytes);
    if (percent >= 0.5)
      words.push_back(absl::StrFormat("%.0f%% %s", percent, name));
  }
  return absl::StrJoin(words, ", ");
}

// What would shrink the parts that are large enough to matter.
std::vector<absl::string_view> Remedies(const GraphQuery& query,
                                        const Plan& plan) {
  const Summary::Memory& memory = plan.summary.memory;
  const int64_t stored = memory.weights_bytes + memory.gradients_bytes +
                         memory.optimizer_state_bytes;
  const bool state_fits = stored < plan.memory_budget_bytes;
  std::vector<absl::string_view> remedies;
  if (query.policy == Policy::kPropagate)
    remedies.push_back("the policy CHEAPEST");
  if (state_fits && !query.training) remedies.push_back("a smaller batch");
  if (state_fits && query.training) {
    if (!query.training->recompute) remedies.push_back("training.recompute");
    remedies.push_back(
        "a smaller batch in the graph, with more training.microbatches");
    if (query.training->overlap &&
        memory.buffers_bytes >
            plan.peak_memory_bytes - plan.memory_budget_bytes) {
      remedies.push_back("leaving out training.overlap");
    }
    if (query.training->pipeline &&
        query.training->pipeline->virtual_stages > 1) {
      remedies.push_back("fewer training.pipeline.virtual_stages");
    }
  }
  if (!state_fits && query.training) {
    remedies.push_back(
        "narrower dtypes, or fewer training.optimizer_bytes_per_element");
  }
  if (query.training && query.training->pipeline) {
    remedies.push_back("other training.pipeline.chunk_segments");
  }
  if (!query.graph.pins.empty() ||
      absl::c_any_of(query.graph.inputs, [](const Graph::Input& input) {
        return input.pinned && input.parameter;
      })) {
    remedies.push_back("fewer pins");
  }
  remedies.push_back("more processes");
  return remedies;
}

}  // namespace

absl::Status OverBudget(const GraphQuery& query, const Plan& least) {
  const Plan* fullest = &least;
  std::string where;
  if (least.pipeline) {
    const std::vector<Plan>& plans = least.pipeline->plans;
    fullest = &*absl::c_max_element(plans, [](const Plan& a, const Plan& b) {
      return a.peak_memory_bytes < b.peak_memory_bytes;
    });
    where = absl::StrCat(" in stage ", fullest - plans.data());
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "cluster.memory_bytes: got ", least.memory_budget_bytes,
      ", but no plan was found that fits; the least memory reached is ",
      least.peak_memory_bytes, " bytes. That peak", where, " is ",
      Shares(*fullest),
      ". What would help: ", absl::StrJoin(Remedies(query, *fullest), "; ")));
}

}  // namespace shardplan
