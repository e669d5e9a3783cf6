// What was fitted to published training runs, and how well it predicts them.
// `./dev bench runs` repeats the fit, and docs/reference/accuracy.md explains
// it.
#ifndef SHARDPLAN_CORE_JOB_ACCURACY_H_
#define SHARDPLAN_CORE_JOB_ACCURACY_H_

#include <cstdint>

#include "core/job/job.h"

namespace shardplan {

// Of the step time: the median error, and the one that 9 in 10 runs stay
// within.
inline constexpr double kMedianError = 0.036;
inline constexpr double kHighError = 0.14;

// What the trainer's runs keep of the rates that the device reaches in short
// benchmarks.
Sustained SustainedBy(const Trainer& trainer, const Device& device);

// A device's memory, less the reserve.
int64_t MemoryBudget(const Job& job);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_ACCURACY_H_
