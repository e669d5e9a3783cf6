// Answers about one op or one tensor, written for people.
#ifndef SHARDPLAN_CLIENT_CLI_ANSWER_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_ANSWER_TEXT_H_

#include <string>

#include "shardplan/v1/catalog.pb.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::cli {

// A heading, a line per operand that says whether it must move, and a line per
// obligation; then the explanation or else the cost, if any. Operands of
// an op that `rules` lacks go by position.
std::string FormatAnswer(const v1::InferSpmdRequest& request,
                         const v1::InferSpmdResponse& response,
                         const v1::ListRulesResponse& rules);

// The same lines for each strategy, under its rank and cost.
std::string FormatStrategies(const v1::InferSpmdRequest& request,
                             const v1::ListStrategiesResponse& response,
                             const v1::ListRulesResponse& rules);

// A row per step, with its result and its cost.
std::string FormatReshard(const v1::PlanReshardRequest& request,
                          const v1::Reshard& reshard);

// "owes MASK_LOOKUP over tp: " and what to do about it.
std::string FormatObligation(const v1::Obligation& obligation,
                             const v1::ProcessMesh& mesh);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_ANSWER_TEXT_H_
