// The request mix, as loads for the two inference RPCs.
#ifndef SHARDPLAN_TESTS_BENCH_INFERENCE_LOADS_H_
#define SHARDPLAN_TESTS_BENCH_INFERENCE_LOADS_H_

#include "absl/types/span.h"
#include "tests/bench/load.h"
#include "tests/bench/request_mix.h"

namespace shardplan::bench {

// 64 calls in flight.
Load UnaryLoad(absl::Span<const MixRequest> mix);
// One batch in flight, every item of which must succeed.
Load BatchLoad(absl::Span<const MixRequest> mix);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_INFERENCE_LOADS_H_
