// The stages of a pipeline and what they send each other, for people.
#ifndef SHARDPLAN_CLIENT_CLI_PIPELINE_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_PIPELINE_TEXT_H_

#include <string>

#include "shardplan/v1/graph.pb.h"

namespace shardplan::cli {

// A row for each stage, for each set of transfers that are alike, and for each
// tied parameter.
std::string FormatPipeline(const v1::PlanGraphResponse::Pipeline& pipeline,
                           const v1::ProcessMesh& mesh);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_PIPELINE_TEXT_H_
