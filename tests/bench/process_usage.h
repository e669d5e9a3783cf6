// What another process has used, as the kernel counts it.
#ifndef SHARDPLAN_TESTS_BENCH_PROCESS_USAGE_H_
#define SHARDPLAN_TESTS_BENCH_PROCESS_USAGE_H_

#include <sys/types.h>

#include <cstdint>

#include "absl/status/statusor.h"

namespace shardplan::bench {

// User and system time of all its threads.
absl::StatusOr<double> CpuSeconds(pid_t pid);
// Since it started.
absl::StatusOr<int64_t> PeakResidentBytes(pid_t pid);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_PROCESS_USAGE_H_
