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

inline constexpr Limit kCoreLimits[] = {kMaxTensorRank, kMaxTensorElements,
                                        kMaxMeshRank,   kMaxProcesses,
                                        kMaxOperands,   kMaxSignatureBytes};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_LIMITS_H_
