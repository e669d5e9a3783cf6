// One operator's query and answer, between the wire and the core.
#ifndef SHARDPLAN_SERVER_CODEC_INFERENCE_H_
#define SHARDPLAN_SERVER_CODEC_INFERENCE_H_

#include "absl/status/status.h"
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

void Encode(const Answer& answer, v1::InferSpmdResponse& response);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_INFERENCE_H_
