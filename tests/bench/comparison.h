// The server's CPU time beside the echo's. A machine's speed drifts, so the two
// take turns and each round gives its own ratio.
#ifndef SHARDPLAN_TESTS_BENCH_COMPARISON_H_
#define SHARDPLAN_TESTS_BENCH_COMPARISON_H_

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "tests/bench/load.h"

namespace shardplan::bench {

// A server process.
struct Contender {
  pid_t pid;
  std::string address;
};

// Medians over the rounds. Times are CPU per item.
struct Comparison {
  double server_microseconds;
  double other_microseconds;
  double ratio;  // Of the server's time to the echo's in the same round.
};

// Prints each round as it ends. `rounds` and `calls_per_round` are positive.
absl::StatusOr<Comparison> Compare(const Contender& server,
                                   const Contender& echo, const Load& load,
                                   int rounds, int64_t calls_per_round);

// The same for a slower peer that times itself. Here the ratio is the peer's
// time to the server's.
absl::StatusOr<Comparison> CompareWithPeer(
    const Contender& server,
    const std::function<absl::StatusOr<double>()>& peer_microseconds,
    const Load& load, int rounds, int64_t calls_per_round);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_COMPARISON_H_
