// One layout, priced by PlanGraph. job.proto explains each field.
#ifndef SHARDPLAN_CORE_JOB_CANDIDATE_H_
#define SHARDPLAN_CORE_JOB_CANDIDATE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/job/job.h"
#include "core/job/layout_request.h"
#include "core/plan/plan.h"

namespace shardplan {

struct Candidate {
  struct Stage {
    int64_t peak_memory_bytes = 0;
    Summary::Memory memory = {};
    std::vector<Summary::Memory> memory_curve;
    int warmup = 0;
  };
  Layout layout;
  double step_seconds = 0;
  int64_t peak_memory_bytes = 0;
  bool fits = false;
  std::string config;
  bool runnable = false;
  double tokens_per_second = 0;
  double mfu = 0;
  int microbatches = 1;
  Cost cost;
  double hidden_seconds = 0;
  double idle_seconds = 0;
  Summary::Time time;
  std::vector<Stage> stages;
  std::vector<Plan::Pipeline::Chunk> chunks;
  std::vector<std::string> parallelism;
  std::optional<LayoutRequest> request;
};

// Sets the layout, its time and its memory. `layout` passes CheckLayout.
absl::StatusOr<Candidate> PriceLayout(const Job& job, const Layout& layout,
                                      const RuleRegistry& rules,
                                      const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CANDIDATE_H_
