#ifndef SHARDPLAN_CORE_RESHARD_DISTANCE_H_
#define SHARDPLAN_CORE_RESHARD_DISTANCE_H_

namespace shardplan {

// The length of a path of steps.
struct Distance {
  double seconds = 0;
  int steps = 0;

  Distance operator+(const Distance& other) const {
    return {seconds + other.seconds, steps + other.steps};
  }
};

// Sums that are equal on paper differ in their last bits. Each step adds a
// share well above that, so that the path with fewer steps weighs less.
inline constexpr double kSharePerStep = 0x1p-44;

inline double Weight(Distance distance) {
  return distance.seconds * (1 + kSharePerStep * distance.steps);
}

inline bool IsShorter(Distance a, Distance b) {
  return Weight(a) < Weight(b) * (1 - kSharePerStep / 2) ||
         (a.steps < b.steps && Weight(a) <= Weight(b));
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RESHARD_DISTANCE_H_
