// Reading the server's list of rules.
#ifndef SHARDPLAN_CLIENT_CLI_RULE_LOOKUP_H_
#define SHARDPLAN_CLIENT_CLI_RULE_LOOKUP_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "shardplan/v1/catalog.pb.h"

namespace shardplan::cli {

using Rule = v1::ListRulesResponse::Rule;
using Operand = v1::ListRulesResponse::Operand;
using Operands = google::protobuf::RepeatedPtrField<Operand>;

// Null if there is none.
const Rule* FindRule(const v1::ListRulesResponse& rules, absl::string_view op);

// The names of `count` tensors given flat for `operands`: "x", or "x[2]" in a
// list. Where the count does not settle which is which, they are "#0", "#1"...
std::vector<std::string> OperandNames(const Operands& operands, int count);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_RULE_LOOKUP_H_
