// The built-in ops, a file per family. Only these files name ops.
#ifndef SHARDPLAN_CORE_RULES_FAMILIES_FAMILIES_H_
#define SHARDPLAN_CORE_RULES_FAMILIES_FAMILIES_H_

// What every family is written with.
#include "core/base/status_macros.h"       // IWYU pragma: export
#include "core/rules/registry.h"           // IWYU pragma: export
#include "core/rules/signature_builder.h"  // IWYU pragma: export

namespace shardplan {

void AddAttentionRules(RuleRegistry& registry);
void AddBinaryRules(RuleRegistry& registry);
void AddConvolutionRules(RuleRegistry& registry);
void AddExpertRules(RuleRegistry& registry);
void AddIndexRules(RuleRegistry& registry);
void AddLossRules(RuleRegistry& registry);
void AddMatmulRules(RuleRegistry& registry);
void AddNormRules(RuleRegistry& registry);
void AddOpaqueRules(RuleRegistry& registry);
void AddOptimizerRules(RuleRegistry& registry);
void AddRandomRules(RuleRegistry& registry);
void AddReductionRules(RuleRegistry& registry);
void AddResampleRules(RuleRegistry& registry);
void AddReshapeRules(RuleRegistry& registry);
void AddScanRules(RuleRegistry& registry);
void AddSliceRules(RuleRegistry& registry);
void AddUnaryRules(RuleRegistry& registry);
void AddViewRules(RuleRegistry& registry);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_FAMILIES_FAMILIES_H_
