// Bounds on what the core takes. They keep its time and memory in proportion
// to the request, and let it pack placements into machine words.
#ifndef SHARDPLAN_CORE_BASE_LIMITS_H_
#define SHARDPLAN_CORE_BASE_LIMITS_H_

#include <cstdint>

#include "absl/strings/string_view.h"

namespace shardplan {

struct Limit {
  absl::string_view name;  // As GetServerInfo reports it and errors quote it.
  int64_t value;
};

inline constexpr Limit kMaxTensorRank = {"max_tensor_rank", 32};
// Leaves headroom in int64, so that a saturated size is always past the limit.
inline constexpr Limit kMaxTensorElements = {"max_tensor_elements",
                                             int64_t{1} << 62};
inline constexpr Limit kMaxMeshRank = {"max_mesh_rank", 12};
inline constexpr Limit kMaxProcesses = {"max_processes", 1 << 20};
// Applies to an op's inputs and to its outputs, each on their own.
inline constexpr Limit kMaxOperands = {"max_operands", 4096};
inline constexpr Limit kMaxSignatureBytes = {"max_signature_bytes", 8192};
// In the units of a WorkMeter: for one reshard, for one tensor's table of them,
// and for ranking one op's strategies.
inline constexpr Limit kMaxReshardWork = {"max_reshard_work", 45'000'000};
inline constexpr Limit kMaxReshardTableWork = {"max_reshard_table_work",
                                               500'000'000};
inline constexpr Limit kMaxStrategyWork = {"max_strategy_work", 100'000'000};
// The longest list of strategies. A longer one is truncated.
inline constexpr Limit kMaxStrategies = {"max_strategies", 10'000};
// So is one whose strategies have more operands than this in all.
inline constexpr Limit kMaxListedOperands = {"max_listed_operands", 100'000};
// Before training adds its own.
inline constexpr Limit kMaxGraphNodes = {"max_graph_nodes", 200'000};
inline constexpr Limit kMaxMicrobatches = {"max_microbatches", 65'536};
// The stages times their virtual stages.
inline constexpr Limit kMaxPipelineChunks = {"max_pipeline_chunks", 512};
// Of a job's model.
inline constexpr Limit kMaxJobLayers = {"max_job_layers", 512};
inline constexpr Limit kMaxJobCandidates = {"max_job_candidates", 100};
// In the units of a WorkMeter: for all of one graph's strategies and reshards.
inline constexpr Limit kMaxGraphWork = {"max_graph_work", 1'000'000'000};
// The size of a graph search's tables, in entries of 8 bytes.
inline constexpr Limit kMaxSearchEntries = {"max_search_entries", 150'000'000};
// In the solver's units. There a search ends with the best plan that it has.
inline constexpr Limit kMaxSolverWork = {"max_solver_work", 30'000'000'000};

inline constexpr Limit kCoreLimits[] = {
    kMaxTensorRank,   kMaxTensorElements,   kMaxMeshRank,
    kMaxProcesses,    kMaxOperands,         kMaxSignatureBytes,
    kMaxReshardWork,  kMaxReshardTableWork, kMaxStrategyWork,
    kMaxStrategies,   kMaxListedOperands,   kMaxGraphNodes,
    kMaxGraphWork,    kMaxSearchEntries,    kMaxSolverWork,
    kMaxMicrobatches, kMaxPipelineChunks,   kMaxJobLayers,
    kMaxJobCandidates};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_LIMITS_H_
