// A training job and its answer, between the wire and the core.
#ifndef SHARDPLAN_SERVER_CODEC_JOB_H_
#define SHARDPLAN_SERVER_CODEC_JOB_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/job/plan_job.h"
#include "shardplan/v1/job.pb.h"

namespace shardplan::server {

// `bytes` is a serialized PlanJobRequest. The core checks the values.
absl::StatusOr<JobQuery> DecodeJob(absl::string_view bytes);

void Encode(const Candidate& candidate,
            v1::PlanJobResponse::Candidate& message);
// Leaves out the candidates, which are large if they have their requests.
void Encode(const JobAnswer& answer, v1::PlanJobResponse& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_JOB_H_
