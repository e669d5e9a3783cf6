// The InferSpmd requests that every benchmark sends: distinct, the same on each
// run, and spread over all op families on a 4x8 mesh.
#ifndef SHARDPLAN_TESTS_BENCH_REQUEST_MIX_H_
#define SHARDPLAN_TESTS_BENCH_REQUEST_MIX_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardplan::bench {

inline constexpr int kMixRequests = 8000;
inline constexpr int kBatchItems = 1000;

struct MixRequest {
  absl::string_view family;
  std::string bytes;  // A serialized InferSpmdRequest.
};

// kMixRequests of them, with the ops in random order.
absl::StatusOr<std::vector<MixRequest>> MakeRequestMix();

// Serialized BatchInferSpmdRequests of kBatchItems items each.
std::vector<std::string> MakeBatches(absl::Span<const MixRequest> mix);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_REQUEST_MIX_H_
