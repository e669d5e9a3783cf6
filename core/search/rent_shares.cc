#include "core/search/rent_shares.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace shardplan {
namespace {

// Counts of terms are rounded up to this many leading bits, which keeps the
// steps few however many terms there are.
constexpr int kCountBits = 5;

int RoundUp(int count) {
  const int bits =
      static_cast<int>(std::bit_width(static_cast<unsigned>(count)));
  const int unit = 1 << std::max(0, bits - kCountBits);
  return (count + unit - 1) / unit * unit;
}

}  // namespace

RentShares::RentShares(int terms, absl::Span<const Moments> holds) {
  std::map<int, int> changes;
  for (const Moments& hold : holds) {
    ++changes[hold.first];
    --changes[hold.last + 1];
  }
  int holders = 0;
  double last = 0;
  extra_shares_[0] = 0;
  for (const auto& [moment, change] : changes) {
    holders += change;
    const int payers = holders == 0 ? terms : std::min(RoundUp(holders), terms);
    const double extra = 1.0 / payers - 1.0 / terms;
    if (extra != last) extra_shares_[moment] = last = extra;
  }
}

double RentShares::Extra(const solver::Multipliers& multipliers,
                         Moments held) const {
  double rent = 0;
  if (multipliers.Over({held.first, held.last + 1}) == 0) return rent;
  auto next = extra_shares_.upper_bound(held.first);
  for (auto step = std::prev(next);
       next != extra_shares_.end() && step->first <= held.last; step = next++) {
    rent +=
        step->second * multipliers.Over({std::max(step->first, held.first),
                                         std::min(next->first, held.last + 1)});
  }
  return rent;
}

}  // namespace shardplan
