// One operator's query and answer, between the wire and the core.
#ifndef SHARDPLAN_SERVER_CODEC_INFERENCE_H_
#define SHARDPLAN_SERVER_CODEC_INFERENCE_H_

#include "absl/status/statusor.h"
#include "core/inference/infer.h"
#include "core/rules/rule_book.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::server {

// Fills a new `query`, which borrows from `request`.
absl::Status Decode(const v1::InferSpmdRequest& request,
                    const ProcessMesh& mesh, OpQuery& query);

absl::Status DecodeCustomRules(
    const google::protobuf::RepeatedPtrField<v1::CustomRule>& messages,
    RuleBook& rules);

absl::StatusOr<Policy> DecodePolicy(v1::Policy policy, Policy unspecified);

// `mesh` was decoded from `mesh_message`.
absl::StatusOr<Pricing> DecodePricing(const v1::Cluster& cluster_message,
                                      const v1::ProcessMesh& mesh_message,
                                      const ProcessMesh& mesh,
                                      const Stop& stop);

void Encode(const Answer& answer, v1::InferSpmdResponse& response);
void Encode(const ExplainedAnswer& answer, v1::InferSpmdResponse& response);
void Encode(const PricedAnswer& priced, v1::Strategy& strategy);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_INFERENCE_H_
