// The same job as InferSpmd, done by PyTorch's DTensor.
#ifndef SHARDPLAN_TESTS_BENCH_DTENSOR_H_
#define SHARDPLAN_TESTS_BENCH_DTENSOR_H_

#include <string>

#include "absl/status/statusor.h"

namespace shardplan::bench {

// Runs dtensor_propagation.py with `python`, prints its table, and returns the
// median op's CPU time.
absl::StatusOr<double> DTensorMicroseconds(const std::string& python);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_DTENSOR_H_
