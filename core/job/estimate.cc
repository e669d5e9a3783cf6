#include "core/job/estimate.h"

#include <algorithm>
#include <functional>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

// What could have moved beside a phase, if there is none.
Lanes Exposed(const Lanes& lanes) {
  return {.kernels = lanes.beside, .alone_once = lanes.beside_once};
}

}  // namespace

const FlightMemo::ByStage& FlightMemo::Of(Schedule schedule) {
  // No stage ever holds more than two rounds of microbatches.
  schedule.microbatches = std::min(schedule.microbatches, 4 * schedule.stages);
  ByStage& stages =
      known_[{schedule.microbatches, schedule.stages, schedule.chunks}];
  for (schedule.stage = static_cast<int>(stages.size());
       schedule.stage < schedule.stages; ++schedule.stage) {
    auto& chunks = stages.emplace_back();
    for (const auto& states : schedule.OthersInFlight()) {
      std::vector<Schedule::Counts>& kept = chunks.emplace_back();
      for (const Schedule::Counts& state : states) {
        const auto covers = [&](const Schedule::Counts& other) {
          return absl::c_equal(other, state, std::greater_equal<>());
        };
        if (absl::c_none_of(kept, covers)) kept.push_back(state);
      }
    }
  }
  return stages;
}

const Estimator::Held* Estimator::Neighbour(int index, int offset) const {
  const int other = index + offset;
  if (other < 0 || other == std::ssize(held_)) return nullptr;
  return sample_.moves_across_chunks || held_[other].chunk == held_[index].chunk
             ? &held_[other]
             : nullptr;
}

StageTime Estimator::TimeOfStage(int stage) const {
  StageTime time = {std::vector<double>(schedule_.chunks),
                    std::vector<double>(schedule_.chunks)};
  const int rounds = RoundsOf(sample_.flat_buffers, schedule_);
  const int last_chunk = schedule_.stages * schedule_.chunks - 1;
  for (const bool backward : {false, true}) {
    const int onward = backward ? -1 : 1;
    for (int i = 0; i < std::ssize(held_); ++i) {
      const auto [sample, chunk] = held_[i];
      const PhaseSample& own = sample->phases[backward];
      const Held* const before = Neighbour(i, -onward);
      const Held* const after = Neighbour(i, onward);
      Lanes lanes = own.lanes;
      if (before == nullptr) lanes += Exposed(own.early);
      if (before != nullptr) lanes += before->sample->phases[backward].late;
      lanes +=
          after ? after->sample->phases[backward].early : Exposed(own.late);
      if ((after == nullptr || after->chunk != chunk) &&
          chunk * schedule_.stages + stage != (backward ? 0 : last_chunk)) {
        lanes += sample_.sends[schedule_.chunks > 1];
      }
      const auto [each, once] = TimeOf(lanes, rounds);
      (backward ? time.backward_seconds : time.forward_seconds)[chunk] += each;
      (backward ? time.after_seconds : time.before_seconds) += once;
    }
  }
  return time;
}

double Estimator::PeakOfStage(int stage) {
  by_chunk_.assign(schedule_.chunks, 0);
  for (const auto [sample, chunk] : held_) {
    by_chunk_[chunk] = std::max(by_chunk_[chunk], sample->table_bytes);
  }
  double kept = absl::c_accumulate(by_chunk_, 0.0);
  double left = 0;
  absl::c_fill(by_chunk_, 0);
  for (const auto [sample, chunk] : held_) {
    kept += sample->kept_bytes;
    left += sample->left_bytes;
    by_chunk_[chunk] += sample->saved_bytes;
  }
  double peak = 0;
  double others = 0;
  for (int i = 0; i < std::ssize(held_); ++i) {
    const auto [sample, chunk] = held_[i];
    if (i == 0 || held_[i - 1].chunk != chunk) {
      others = 0;
      for (const Schedule::Counts& counts : flights_[stage][chunk]) {
        others =
            std::max(others, absl::c_inner_product(counts, by_chunk_, 0.0));
        work_ += schedule_.chunks / 8;
      }
    }
    left -= sample->left_bytes;
    for (const bool backward : {false, true}) {
      const int onward = backward ? -1 : 1;
      const Held* const before = Neighbour(i, -onward);
      const Held* const after = Neighbour(i, onward);
      double bytes =
          sample->phases[backward].bytes[before != nullptr][after != nullptr];
      if (backward) bytes += left;
      if (before) bytes += before->sample->phases[backward].late_bytes;
      if (after) bytes += after->sample->phases[backward].early_bytes;
      peak = std::max(peak, kept + others + bytes);
    }
    kept += sample->saved_bytes;
  }
  return peak;
}

Estimate Estimator::Of(const std::vector<int>& stage_layers) {
  std::vector<int> starts = {0};  // Segments, by chunk.
  int layers = 0;
  for (const int count : stage_layers) starts.push_back((layers += count) + 1);
  ++starts.back();
  Estimate estimate;
  double most = 0;
  double sum = 0;
  for (int stage = 0; stage < schedule_.stages; ++stage) {
    held_.clear();
    for (int chunk = 0; chunk < schedule_.chunks; ++chunk) {
      const int index = chunk * schedule_.stages + stage;
      for (int segment = starts[index]; segment < starts[index + 1];
           ++segment) {
        held_.push_back({&sample_.segments[kinds_.of_segment[segment]], chunk});
      }
    }
    estimate.times.push_back(TimeOfStage(stage));
    estimate.peak_bytes.push_back(PeakOfStage(stage));
    const double seconds = estimate.times.back().Amortized(schedule_);
    most = std::max(most, seconds);
    sum += seconds;
  }
  work_ += 2 * layers + 4 * schedule_.stages;
  estimate.formula_seconds = StepSeconds(schedule_, most, sum);
  return estimate;
}

double Estimator::SecondsOf(const Estimate& estimate) {
  if (schedule_.stages == 1) return estimate.formula_seconds;
  const auto run = [&](int microbatches) {
    Schedule brief = schedule_;
    brief.microbatches = microbatches;
    work_ += int64_t{brief.PassCount()} * brief.stages / 2;
    return RunSchedule(brief, estimate.times);
  };
  // Once the pipeline is full, each round of microbatches adds the same time.
  constexpr int kLeastPasses = 256;
  const int round = schedule_.stages;
  const int full =
      round * std::max(3, kLeastPasses / (round * round * schedule_.chunks));
  double seconds = 0;
  if (schedule_.microbatches <= 2 * full + round) {
    seconds = run(schedule_.microbatches);
  } else {
    const double start = run(full);
    seconds = start + (run(full + round) - start) *
                          (schedule_.microbatches - full) / round;
  }
  return std::max(estimate.formula_seconds, seconds);
}

}  // namespace shardplan
