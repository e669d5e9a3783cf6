// The pieces of a plan, from the core to the wire.
#ifndef SHARDPLAN_SERVER_CODEC_PLAN_H_
#define SHARDPLAN_SERVER_CODEC_PLAN_H_

#include "core/plan/plan.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::server {

void Encode(const Graph::Input& input, v1::Graph::Input& message);
void Encode(const Graph::Node& node, v1::Graph::Node& message);
void Encode(const Plan::Output& output, v1::PlanGraphResponse::Output& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_PLAN_H_
