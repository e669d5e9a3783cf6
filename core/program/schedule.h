// The order in which the stages of a pipeline run their microbatches: 1F1B, as
// Megatron-LM has it. A step without a pipeline is one stage with one chunk.
#ifndef SHARDPLAN_CORE_PROGRAM_SCHEDULE_H_
#define SHARDPLAN_CORE_PROGRAM_SCHEDULE_H_

#include <vector>

#include "absl/types/span.h"

namespace shardplan {

struct Schedule {
  // One microbatch's way through one of a stage's chunks.
  struct Pass {
    bool backward;
    int chunk;  // Within the stage.
  };
  // By chunk: a number of microbatches.
  using Counts = std::vector<int>;

  int microbatches = 1;
  int stages = 1;
  int chunks = 1;  // Of each stage.
  int stage = 0;   // The one that the methods are about.

  // How many microbatches' time a step takes, if all stages are equally quick.
  double Length() const { return microbatches + (stages - 1.0) / chunks; }

  int Warmup() const;
  int PassCount() const { return 2 * microbatches * chunks; }
  Pass At(int turn) const;

  // By chunk: each distinct state in which one of its passes runs. A state
  // counts the other microbatches that each chunk holds for their backward
  // passes. The state with the most comes first, and of several the most even
  // one.
  std::vector<std::vector<Counts>> OthersInFlight() const;
};

// How long one stage's work takes.
struct StageTime {
  // One microbatch's passes, by chunk.
  std::vector<double> forward_seconds;
  std::vector<double> backward_seconds;
  // What a step does only once, before and after those.
  double before_seconds = 0;
  double after_seconds = 0;

  // For each microbatch, with its share of what is done once.
  double Amortized(const Schedule& schedule) const;
};

// A step's time by formula, from the most and the sum of the stages' amortized
// times. All but the first microbatch's share of a chunk wait for the slowest.
inline double StepSeconds(const Schedule& schedule, double most, double sum) {
  const double share = 1.0 / schedule.chunks;
  return (schedule.microbatches - share) * most + share * sum;
}

// A step's time by running the schedule, in which unequal chunks stall others.
double RunSchedule(Schedule schedule, absl::Span<const StageTime> times);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_SCHEDULE_H_
