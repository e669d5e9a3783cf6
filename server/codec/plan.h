// The pieces of a plan, from the core to the wire.
#ifndef SHARDPLAN_SERVER_CODEC_PLAN_H_
#define SHARDPLAN_SERVER_CODEC_PLAN_H_

#include "core/plan/plan.h"
#include "shardplan/v1/graph.pb.h"

namespace shardplan::server {

void Encode(const Graph::Input& input, v1::Graph::Input& message);
// These two leave out `scope` and `after_node`, which a fingerprint ignores.
void Encode(const Graph::Node& node, v1::Graph::Node& message);
void Encode(const Plan::Output& output, v1::PlanGraphResponse::Output& message);
void Encode(
    const Ties& ties,
    google::protobuf::RepeatedPtrField<v1::PlanGraphResponse::Tie>& messages);
void Encode(const Summary::Time& time, v1::PlanSummary::Time& message);
void Encode(const Summary::Memory& memory, v1::PlanSummary::Memory& message);
void Encode(const Plan::Pipeline::Chunk& chunk,
            v1::PlanGraphResponse::Pipeline::Chunk& message);
void Encode(const Summary& summary, v1::PlanSummary& message);

// The figures of the whole step, without the summary.
void EncodeTotals(const Plan& plan, v1::PlanGraphResponse& message);
// These two leave out the stages' plans, and the second the stages altogether.
void Encode(const Plan::Pipeline::Stage& stage,
            v1::PlanGraphResponse::Pipeline::Stage& message);
void Encode(const Plan::Pipeline& pipeline,
            v1::PlanGraphResponse::Pipeline& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_PLAN_H_
