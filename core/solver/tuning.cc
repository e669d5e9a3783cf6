#include "core/solver/tuning.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"

namespace shardplan::solver {
namespace {

// A variable's role is told by its own table of costs and this many before.
constexpr int kContext = 12;
constexpr size_t kMostMoves = 64;
constexpr int kMostPasses = 3;
constexpr int kMostDescents = 4;
constexpr double kPriceStep = 1.5;
constexpr double kSamePrice = 0.1;

double Merit(const Sample& sample, double price) {
  return sample.outcome.cost + (price == 0 ? 0 : price * sample.peak);
}

}  // namespace

Tuning::Tuning(const Problem& problem, double limit, Incumbent& incumbent,
               Effort& effort)
    : limit_(limit), incumbent_(incumbent), effort_(effort) {
  absl::flat_hash_map<std::vector<const double*>, size_t> known;
  for (int i = 0; i < std::ssize(problem.variables); ++i) {
    std::vector<const double*> tables;
    for (int j = std::max(0, i - kContext); j <= i; ++j) {
      tables.push_back(problem.variables[j].costs.data());
    }
    const auto [entry, is_new] =
        known.try_emplace(std::move(tables), roles_.size());
    if (is_new) roles_.emplace_back();
    roles_[entry->second].push_back(i);
  }
  absl::c_stable_sort(
      roles_, [](const auto& a, const auto& b) { return a.size() > b.size(); });
}

std::vector<Tuning::Move> Tuning::FindMoves(
    const std::vector<SamplePtr>& samples) const {
  std::vector<Move> moves;
  for (int role = 0; role < std::ssize(roles_); ++role) {
    const int variable = roles_[role][roles_[role].size() / 2];
    absl::flat_hash_set<int> seen;
    for (const SamplePtr& sample : samples) {
      const int value = sample->values[variable];
      if (seen.insert(value).second) moves.push_back({role, value});
    }
  }
  return moves;
}

SamplePtr Tuning::Try(const Sample& from, Move move) {
  Values values = from.values;
  for (const int variable : roles_[move.role]) values[variable] = move.value;
  return incumbent_.Try(std::move(values));
}

SamplePtr Tuning::Descend(SamplePtr sample, const std::vector<Move>& moves,
                          double price) {
  for (int pass = 0; pass < kMostPasses; ++pass) {
    // The greatest gains go first, as the first to fill a hinge shuts others
    // out.
    std::vector<std::pair<double, size_t>> gains;
    for (size_t i = 0, tried = 0;
         i < moves.size() && tried < kMostMoves && !effort_.stopped(); ++i) {
      const std::vector<int>& variables = roles_[moves[i].role];
      if (sample->values[variables[variables.size() / 2]] == moves[i].value)
        continue;
      ++tried;
      const double merit = Merit(*Try(*sample, moves[i]), price);
      if (merit < Merit(*sample, price) * (1 - kRounding))
        gains.emplace_back(merit, i);
    }
    if (gains.empty()) break;
    std::sort(gains.begin(), gains.end());
    for (const auto& [merit, i] : gains) {
      SamplePtr next = Try(*sample, moves[i]);
      if (Merit(*next, price) < Merit(*sample, price)) sample = std::move(next);
    }
  }
  return sample;
}

std::vector<SamplePtr> Tuning::Run(const std::vector<SamplePtr>& samples,
                                   double price) {
  std::vector<SamplePtr> ranked = samples;
  const auto better = [&](const SamplePtr& a, const SamplePtr& b) {
    return Merit(*a, price) < Merit(*b, price);
  };
  absl::c_stable_sort(ranked, better);
  const std::vector<Move> moves = FindMoves(ranked);
  SamplePtr start = ranked[0];
  if (absl::c_linear_search(ends_, start) &&
      std::abs(price - last_price_) <= kSamePrice * price) {
    return {};
  }
  last_price_ = price;
  std::vector<SamplePtr> ends;

  // Looks for one on each side of the limit, to splice.
  SamplePtr over;
  SamplePtr under;
  for (int i = 0; i < kMostDescents && !(over && under); ++i) {
    start = Descend(start, moves, price);
    ends.push_back(start);
    (start->peak > limit_ ? over : under) = start;
    if (price == 0) break;
    price *= start->peak > limit_ ? kPriceStep : 1 / kPriceStep;
  }
  if (over && under) incumbent_.Splice(*under, *over);
  ends_.insert(ends_.end(), ends.begin(), ends.end());
  return ends;
}

}  // namespace shardplan::solver
