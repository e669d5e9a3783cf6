// What the search among layouts minimises.
#ifndef SHARDPLAN_CORE_JOB_SCORE_H_
#define SHARDPLAN_CORE_JOB_SCORE_H_

#include <algorithm>
#include <cmath>
#include <compare>

namespace shardplan {

// Those that fit are ordered by time, and the others come after them by memory.
struct Score {
  static Score Of(double peak_bytes, double budget_bytes, double seconds) {
    return {std::max(std::round(peak_bytes) - budget_bytes, 0.0),
            Rounded(seconds)};
  }
  // To about nine digits, so that sums in another order still tie.
  static double Rounded(double value) {
    constexpr int kBits = 30;
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    return std::ldexp(std::round(fraction * (1 << kBits)), exponent - kBits);
  }

  double excess_bytes = 0;  // Over the budget.
  double seconds = 0;

  bool fits() const { return excess_bytes == 0; }
  auto operator<=>(const Score&) const = default;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_SCORE_H_
