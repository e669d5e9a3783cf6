#ifndef SHARDPLAN_TESTS_CORE_RULES_OP_TABLE_H_
#define SHARDPLAN_TESTS_CORE_RULES_OP_TABLE_H_

#include <string>

namespace shardplan {

// The text of docs/reference/ops.md, from the built-in rules.
std::string OpTable();

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_RULES_OP_TABLE_H_
