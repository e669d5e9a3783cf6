// Sends serialized requests to a gRPC server as fast as it answers them.
#ifndef SHARDPLAN_TESTS_BENCH_LOAD_H_
#define SHARDPLAN_TESTS_BENCH_LOAD_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace shardplan::bench {

struct Load {
  std::string rpc;                    // Of ShardPlanner, such as "InferSpmd".
  std::vector<std::string> requests;  // Sent in turn, over and over.
  int calls_in_flight = 1;
  int items_per_call = 1;
  // For RPCs whose reply can hold failures although the call succeeded.
  std::function<absl::Status(absl::string_view reply)> check_reply;
};

// Makes `calls` calls to a server on loopback, over up to four connections.
// Stops at the first that fails.
absl::Status SendLoad(absl::string_view address, const Load& load,
                      int64_t calls);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_LOAD_H_
