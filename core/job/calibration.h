// Scales a job's times to agree with one step that was measured.
#ifndef SHARDPLAN_CORE_JOB_CALIBRATION_H_
#define SHARDPLAN_CORE_JOB_CALIBRATION_H_

#include <string>

#include "absl/status/statusor.h"
#include "core/job/plan_job.h"

namespace shardplan {

struct Calibration {
  double factor = 1;
  std::string sentence;  // For the answer's assumptions.
};

// `fixed` is the request's layout, and `ideal_seconds` a step's time at an MFU
// of 100%. Errors are about "measured.<field>".
absl::StatusOr<Calibration> Calibrate(const Job& job,
                                      const PartialLayout& fixed,
                                      const JobQuery::Measurement& measured,
                                      double ideal_seconds,
                                      const RuleRegistry& rules,
                                      const Stop& stop);

// Multiplies each of its times.
void ScaleTimes(double factor, Candidate& candidate);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CALIBRATION_H_
