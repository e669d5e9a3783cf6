// Bounds on calls, beside the core's on their content. Past one of these, a
// call is RESOURCE_EXHAUSTED.
#ifndef SHARDPLAN_SERVER_CONSTANTS_LIMITS_H_
#define SHARDPLAN_SERVER_CONSTANTS_LIMITS_H_

#include "core/base/limits.h"

namespace shardplan::server {

inline constexpr int64_t kKiB = 1024;
inline constexpr int64_t kMiB = 1024 * kKiB;

// Also bounds each item of a batch. Holds the ids of the largest mesh.
inline constexpr Limit kMaxInferBytes = {"max_infer_spmd_request_bytes",
                                         4 * kMiB};
inline constexpr Limit kMaxBatchBytes = {"max_batch_infer_spmd_request_bytes",
                                         16 * kMiB};
inline constexpr Limit kMaxLocateBytes = {"max_locate_shards_request_bytes",
                                          8 * kMiB};
inline constexpr Limit kMaxReshardBytes = {"max_plan_reshard_request_bytes",
                                           4 * kMiB};
inline constexpr Limit kMaxListStrategiesBytes = {
    "max_list_strategies_request_bytes", 4 * kMiB};
inline constexpr Limit kMaxPlanBytes = {"max_plan_graph_request_bytes",
                                        64 * kMiB};
inline constexpr Limit kMaxJobBytes = {"max_plan_job_request_bytes", kMiB};
inline constexpr Limit kMaxListRulesBytes = {"max_list_rules_request_bytes",
                                             kKiB};
inline constexpr Limit kMaxServerInfoBytes = {
    "max_get_server_info_request_bytes", kKiB};
inline constexpr Limit kMaxBatchItems = {"max_batch_items", 50'000};
// Of all its items' searches together, in the units of a WorkMeter.
inline constexpr Limit kMaxBatchWork = {"max_batch_work", 300'000'000};
inline constexpr Limit kMaxReplyBytes = {"max_reply_bytes", 64 * kMiB};
// A training step's plan takes about ten times the bytes of its graph. This
// also bounds a job's reply, which may hold a graph for each candidate.
inline constexpr Limit kMaxPlanReplyBytes = {"max_plan_graph_reply_bytes",
                                             512 * kMiB};
// These two bound the memory of a PlanGraphRequest, which its size alone does
// not. A piece is what is parsed at once: an input, node, output or pin, or all
// that the request holds beside its graph.
inline constexpr Limit kMaxGraphPieceBytes = {"max_graph_piece_bytes",
                                              4 * kMiB};
// Inputs, nodes, outputs and pins, and each node's operands, specs and attrs.
inline constexpr Limit kMaxGraphEntries = {"max_graph_entries", 2'000'000};

inline constexpr Limit kServerLimits[] = {
    kMaxInferBytes,      kMaxBatchBytes,          kMaxLocateBytes,
    kMaxReshardBytes,    kMaxListStrategiesBytes, kMaxListRulesBytes,
    kMaxServerInfoBytes, kMaxBatchItems,          kMaxBatchWork,
    kMaxReplyBytes,      kMaxPlanBytes,           kMaxPlanReplyBytes,
    kMaxGraphPieceBytes, kMaxGraphEntries,        kMaxJobBytes};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CONSTANTS_LIMITS_H_
