#include "core/search/rent_shares.h"

#include <vector>

#include "gtest/gtest.h"

namespace shardplan {
namespace {

TEST(RentSharesTest, TermsTogetherPayEachMomentAtMostOnceAndNearlyInFull) {
  for (const int terms : {2, 22, 300}) {
    // As for a weight that is read at each step, forwards and then backwards.
    std::vector<Moments> holds;
    holds.reserve(terms);
    for (int i = 0; i < terms; ++i) holds.push_back({i, 2 * terms - 1 - i});
    const RentShares shares(terms, holds);
    for (int moment = 0; moment < 2 * terms; ++moment) {
      std::vector<double> by_moment(size_t{2} * terms);
      by_moment[moment] = 1;
      const solver::Multipliers multipliers(by_moment);
      double paid = 0;
      for (const Moments& hold : holds) {
        paid += multipliers.Over({hold.first, hold.last + 1}) / terms +
                shares.Extra(multipliers, hold);
      }
      EXPECT_LE(paid, 1 + solver::kRounding) << terms << ", " << moment;
      EXPECT_GE(paid, 0.94) << terms << ", " << moment;
    }
  }
}

}  // namespace
}  // namespace shardplan
