// Puts the stages of a whole model together from a sample's segments.
#ifndef SHARDPLAN_CORE_JOB_ESTIMATE_H_
#define SHARDPLAN_CORE_JOB_ESTIMATE_H_

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "core/job/sample.h"
#include "core/program/schedule.h"

namespace shardplan {

// Remembers what Schedule::OthersInFlight says of every stage, without the
// states that hold no more than another.
class FlightMemo {
 public:
  using ByStage = std::vector<std::vector<std::vector<Schedule::Counts>>>;

  const ByStage& Of(Schedule schedule);

 private:
  std::map<std::array<int, 3>, ByStage> known_;
};

struct Estimate {
  // These two are by stage.
  std::vector<StageTime> times;
  std::vector<double> peak_bytes;
  double formula_seconds = 0;  // As StepSeconds has it.
};

class Estimator {
 public:
  // Borrows all but `schedule`. It counts what it does in `work`.
  Estimator(const SegmentKinds& kinds, const Sample& sample,
            const Schedule& schedule, FlightMemo& flights, int64_t& work)
      : kinds_(kinds),
        sample_(sample),
        schedule_(schedule),
        flights_(flights.Of(schedule)),
        work_(work) {}

  const Schedule& schedule() const { return schedule_; }
  int layers() const { return static_cast<int>(kinds_.of_segment.size()) - 2; }

  Estimate Of(const std::vector<int>& stage_layers);

  // A step's time, with the stalls that only running the schedule shows.
  double SecondsOf(const Estimate& estimate);

 private:
  // A segment of the stage that is being put together.
  struct Held {
    const SegmentSample* sample;
    int chunk;  // Within the stage.
  };

  // The segment `offset` places on, if its phases may hide those of `index`.
  const Held* Neighbour(int index, int offset) const;
  StageTime TimeOfStage(int stage) const;
  double PeakOfStage(int stage);

  const SegmentKinds& kinds_;
  const Sample& sample_;
  const Schedule schedule_;
  const FlightMemo::ByStage& flights_;
  int64_t& work_;
  std::vector<Held> held_;
  std::vector<double> by_chunk_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_ESTIMATE_H_
