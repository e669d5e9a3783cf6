#include "core/program/schedule.h"

#include <algorithm>
#include <deque>

#include "absl/algorithm/container.h"

namespace shardplan {
int Schedule::Warmup() const {
  const int later = stages - stage - 1;
  return std::min(chunks == 1 ? later : 2 * later + (chunks - 1) * stages,
                  microbatches * chunks);
}

Schedule::Pass Schedule::At(int turn) const {
  const int warmup = Warmup();
  const int each_way = microbatches * chunks;
  bool backward = false;
  int index = turn;  // Among the passes in its direction.
  if (turn >= 2 * each_way - warmup) {
    backward = true;
    index = turn - each_way;
  } else if (turn >= warmup) {
    backward = (turn - warmup) % 2 == 1;
    index = (turn - warmup) / 2 + (backward ? 0 : warmup);
  }
  const int chunk = index / stages % chunks;
  return {backward, backward ? chunks - 1 - chunk : chunk};
}

std::vector<std::vector<Schedule::Counts>> Schedule::OthersInFlight() const {
  // After a few rounds of microbatches, the states repeat.
  Schedule brief = *this;
  brief.microbatches = std::min(microbatches, 5 * stages);
  std::vector<std::vector<Counts>> states(chunks);
  Counts held(chunks);
  for (int turn = 0; turn < brief.PassCount(); ++turn) {
    const auto [backward, chunk] = brief.At(turn);
    if (!backward) ++held[chunk];
    Counts& others = states[chunk].emplace_back(held);
    for (int earlier = 0; earlier <= chunk; ++earlier) --others[earlier];
    if (backward) --held[chunk];
  }
  for (std::vector<Counts>& all : states) {
    absl::c_sort(all, [](const Counts& a, const Counts& b) {
      const int more = absl::c_accumulate(a, 0) - absl::c_accumulate(b, 0);
      return more != 0 ? more > 0 : a < b;
    });
    all.erase(std::unique(all.begin(), all.end()), all.end());
  }
  return states;
}

double StageTime::Amortized(const Schedule& schedule) const {
  return absl::c_accumulate(forward_seconds, 0.0) +
         absl::c_accumulate(backward_seconds, 0.0) +
         (before_seconds + after_seconds) / schedule.Length();
}

double RunSchedule(Schedule schedule, absl::Span<const StageTime> times) {
  // A microbatch's route is every chunk forwards, and then backwards. For each
  // place on it: when the microbatches that wait there arrived.
  const int places = 2 * schedule.stages * schedule.chunks;
  std::vector<std::deque<double>> waiting(places + 1);
  waiting[0].resize(schedule.microbatches);
  std::vector<int> turns(schedule.stages);
  std::vector<double> clocks;
  clocks.reserve(times.size());
  for (const StageTime& time : times) clocks.push_back(time.before_seconds);

  for (bool moved = true; moved;) {
    moved = false;
    for (int stage = 0; stage < schedule.stages; ++stage) {
      schedule.stage = stage;
      for (int& turn = turns[stage]; turn < schedule.PassCount(); ++turn) {
        const auto [backward, chunk] = schedule.At(turn);
        const int ahead = chunk * schedule.stages + stage;
        const int place = backward ? places - 1 - ahead : ahead;
        if (waiting[place].empty()) break;
        clocks[stage] = std::max(clocks[stage], waiting[place].front()) +
                        (backward ? times[stage].backward_seconds
                                  : times[stage].forward_seconds)[chunk];
        waiting[place].pop_front();
        waiting[place + 1].push_back(clocks[stage]);
        moved = true;
      }
    }
  }
  double seconds = 0;
  for (int stage = 0; stage < schedule.stages; ++stage) {
    seconds = std::max(seconds, clocks[stage] + times[stage].after_seconds);
  }
  return seconds;
}

}  // namespace shardplan
