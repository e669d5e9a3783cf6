#include "server/codec/job.h"

#include <chrono>

#include "core/base/status_macros.h"
#include "core/job/plan_job.h"
#include "server/handlers/handlers.h"

namespace shardplan::server {

absl::StatusOr<Parts> HandlePlanJob(const Environment& environment,
                                    absl::string_view request, const Stop& stop,
                                    ReplyWriter& writer) {
  environment.metrics.CountPlanSearch();
  ASSIGN_OR_RETURN(const JobQuery query, DecodeJob(request));
  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const JobAnswer answer,
                   PlanJob(query, environment.rules, stop));
  const std::chrono::duration<double> elapsed =
      std::chrono::steady_clock::now() - start;
  environment.metrics.CountJob(elapsed.count());
  for (const Candidate& candidate : answer.candidates) {
    RETURN_IF_ERROR(stop.Check());
    v1::PlanJobResponse one;
    Encode(candidate, *one.add_candidates());
    RETURN_IF_ERROR(writer.Append(one));
  }
  v1::PlanJobResponse rest;
  Encode(answer, rest);
  RETURN_IF_ERROR(writer.Append(rest));
  return Parts();
}

}  // namespace shardplan::server
