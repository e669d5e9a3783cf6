// PlanJob. job.proto explains each field.
#ifndef SHARDPLAN_CORE_JOB_PLAN_JOB_H_
#define SHARDPLAN_CORE_JOB_PLAN_JOB_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/job/candidate.h"
#include "core/job/hf_config.h"
#include "core/job/job.h"
#include "core/job/model_counts.h"
#include "core/job/trainers.h"
#include "core/rules/registry.h"

namespace shardplan {

// As the request states it. Nothing has been checked.
struct JobQuery {
  struct Measurement {
    PartialLayout layout;
    double step_seconds = 0;
  };
  HfConfig model;
  Hardware hardware;
  int64_t sequence_length = 0;
  int64_t global_batch = 0;
  TrainerSpec trainer;
  PartialLayout layout;
  int limit = 0;
  std::optional<Measurement> measured;
  bool with_requests = false;
  Sustained sustained;
};

struct JobAnswer {
  struct FreePlan {
    double step_seconds = 0;
    int64_t peak_memory_bytes = 0;
    double gain = 0;
    int candidate = 0;
    std::vector<std::string> parallelism;
    std::optional<LayoutRequest> request;
  };
  std::vector<Candidate> candidates;
  ModelCounts model;
  std::string hardware;
  Trainer trainer;
  int64_t memory_budget_bytes = 0;
  std::vector<std::string> assumptions;
  double median_error = 0;
  double high_error = 0;
  double calibration = 1;
  int64_t devices_needed = 0;
  std::optional<FreePlan> free_plan;
  Sustained sustained;
};

// Checks all but the layouts. Errors name the request's fields.
absl::StatusOr<Job> SettleJob(const JobQuery& query);

// Errors name the request's fields.
absl::StatusOr<JobAnswer> PlanJob(const JobQuery& query,
                                  const RuleRegistry& rules, const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_PLAN_JOB_H_
