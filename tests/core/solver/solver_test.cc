#include "core/solver/solver.h"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "core/solver/simplex.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/solver/table_problem.h"

namespace shardplan::solver {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;

struct Recipe {
  int nodes;
  int edges;
  int most_values;
  int forbidden_percent = 0;
};

// Its costs have no structure, so the relaxation is loose and the search works.
std::unique_ptr<TableProblem> RandomProblem(int seed, const Recipe& recipe) {
  std::mt19937 random(seed);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  std::vector<TableProblem::Node> nodes(recipe.nodes);
  for (TableProblem::Node& node : nodes) {
    for (int values = 1 + below(recipe.most_values); values > 0; --values) {
      node.costs.push_back(below(100));
      node.usage.push_back(below(50));
    }
    node.interval.begin = below(4);
    node.interval.end = node.interval.begin + below(4);
  }
  std::vector<TableProblem::Edge> edges;
  for (int i = 0; i < recipe.edges; ++i) {
    const int first = below(recipe.nodes);
    const int second = (first + 1 + below(recipe.nodes - 1)) % recipe.nodes;
    const auto rows = static_cast<int>(nodes[first].costs.size());
    const auto columns = static_cast<int>(nodes[second].costs.size());
    std::vector<double> costs(static_cast<size_t>(rows) * columns);
    for (double& cost : costs) {
      cost = below(100) < recipe.forbidden_percent ? kForbidden : below(100);
    }
    costs[0] = below(100);  // So that some choice is allowed.
    edges.push_back({first, second, Matrix(rows, columns, std::move(costs))});
  }
  return std::make_unique<TableProblem>(std::move(nodes), std::move(edges),
                                        kForbidden);
}

double PeakOf(const Outcome& outcome) {
  double peak = 0;
  for (const double usage : outcome.usage) peak = std::max(peak, usage);
  return peak;
}

// Each peak at which a lower cost becomes possible, with that cost.
std::vector<std::pair<double, double>> Frontier(const Problem& problem) {
  std::vector<std::pair<double, double>> all;
  Values values(problem.variables.size());
  for (size_t carry = 0; carry < values.size();) {
    const Outcome outcome = problem.evaluate(values);
    if (outcome.cost != kForbidden) {
      all.emplace_back(PeakOf(outcome), outcome.cost);
    }
    for (carry = 0; carry < values.size(); ++carry) {
      if (++values[carry] < std::ssize(problem.variables[carry].costs)) break;
      values[carry] = 0;
    }
  }
  std::sort(all.begin(), all.end());
  std::vector<std::pair<double, double>> frontier;
  for (const auto& point : all) {
    if (frontier.empty() || point.second < frontier.back().second) {
      frontier.push_back(point);
    }
  }
  return frontier;
}

void ExpectOptimal(Problem& problem, double optimum) {
  const Result result = *Solve(problem, {.relative_gap = 0});
  EXPECT_TRUE(result.fits);
  EXPECT_EQ(result.cost, optimum);
  EXPECT_THAT(result.lower_bound, DoubleNear(optimum, 1e-6));
  const Outcome outcome = problem.evaluate(result.values);
  EXPECT_EQ(outcome.cost, result.cost);
  EXPECT_LE(PeakOf(outcome), problem.usage_limit);
}

TEST(SolverTest, AgreesWithExhaustiveSearchAtEveryLimit) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const auto table =
        RandomProblem(seed, {8, 4 + seed % 16, 4, seed % 3 * 10});
    Problem& problem = table->problem();
    const auto frontier = Frontier(problem);
    ExpectOptimal(problem, frontier.back().second);
    for (size_t i = 0; i < frontier.size(); ++i) {
      problem.usage_limit = frontier[i].first;
      ExpectOptimal(problem, frontier[i].second);
      if (--problem.usage_limit < 0) continue;
      if (i > 0) {
        ExpectOptimal(problem, frontier[i - 1].second);
        continue;
      }
      const Result result = *Solve(problem, {.relative_gap = 0});
      EXPECT_FALSE(result.fits);
      EXPECT_EQ(result.peak_usage, frontier[0].first);
    }
  }
}

TEST(SolverTest, BoundHoldsHoweverEarlyItEnds) {
  int unfinished = 0;
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    const auto table = RandomProblem(seed, {10, 40, 4});
    Problem& problem = table->problem();
    const auto frontier = Frontier(problem);
    const auto [limit, optimum] = frontier[frontier.size() / 2];
    problem.usage_limit = limit;
    const Result hurried =
        *Solve(problem, {.relative_gap = 0, .work_limit = 1});
    EXPECT_LE(hurried.lower_bound, optimum + 1e-6);
    unfinished += static_cast<int>(hurried.lower_bound < optimum - 1);
    const Result rough = *Solve(problem, {.relative_gap = 0.1});
    EXPECT_LE(rough.lower_bound, optimum + 1e-6);
    EXPECT_LE(rough.cost, rough.lower_bound * 1.1 + 1e-6);
  }
  EXPECT_GT(unfinished, 50);
}

// A chain of equal links, each of which can save 1 of usage for 1 of cost.
TEST(SolverTest, LetsOnlySomeOfManyEqualPartsGiveWay) {
  constexpr int kLinks = 1000;
  std::vector<TableProblem::Edge> edges;
  for (int i = 1; i < kLinks; ++i) {
    edges.push_back({i - 1, i, Matrix(2, 2, {0, 3, 3, 0})});
  }
  TableProblem table(
      std::vector<TableProblem::Node>(kLinks, {{1, 2}, {1, 0}, {0, 1}}),
      std::move(edges), /*usage_limit=*/700);
  const Result result = *Solve(table.problem(), {});
  EXPECT_EQ(result.cost, kLinks + 300 + 3);
  EXPECT_EQ(result.peak_usage, 700);
}

TEST(SolverTest, SpreadsAMixtureEvenlyIfAsked) {
  // Every fourth variable can save 1 of usage for 1 of cost, and half must.
  constexpr int kParts = 64;
  std::vector<TableProblem::Node> nodes(4 * kParts, {{0}, {0}, {0, 1}});
  std::vector<TableProblem::Edge> edges;
  for (int i = 0; i < 4 * kParts; i += 4) nodes[i] = {{1, 2}, {1, 0}, {0, 1}};
  for (int i = 1; i < 4 * kParts; ++i) {
    const int rows = i % 4 == 1 ? 2 : 1, columns = i % 4 == 0 ? 2 : 1;
    edges.push_back(
        {i - 1, i, Matrix(rows, columns, std::vector<double>(rows * columns))});
  }
  TableProblem table(std::move(nodes), std::move(edges), kParts / 2.0);
  Problem& problem = table.problem();
  const auto evaluate = problem.evaluate;
  for (const bool interleaves : {false, true}) {
    int shortest = kParts;  // Of the longest runs of equal parts that fit.
    problem.evaluate = [&](const Values& values) {
      const Values by_node = table.ByNode(values);
      int longest = 1;
      for (int i = 4, run = 1; i < 4 * kParts; i += 4) {
        run = by_node[i] == by_node[i - 4] ? run + 1 : 1;
        longest = std::max(longest, run);
      }
      const Outcome outcome = evaluate(values);
      if (outcome.usage[0] == problem.usage_limit) {
        shortest = std::min(shortest, longest);
      }
      return outcome;
    };
    ASSERT_TRUE(Solve(problem, {.interleaves = interleaves})->fits);
    EXPECT_EQ(shortest <= 3, interleaves) << shortest;
  }
}

TEST(SolverTest, WorkIsLimitedByCountAndRepeatsExactly) {
  const auto table = RandomProblem(1, {200, 900, 8});
  table->problem().usage_limit = 1500;
  const Options options = {.relative_gap = 0, .work_limit = 20'000'000};
  const Result first = *Solve(table->problem(), options);
  const Result second = *Solve(table->problem(), options);
  EXPECT_LT(first.lower_bound, first.cost - 1);
  EXPECT_LT(first.work, 3 * options.work_limit);
  EXPECT_EQ(first.values, second.values);
  EXPECT_EQ(first.work, second.work);
  EXPECT_EQ(first.lower_bound, second.lower_bound);
}

TEST(SolverTest, MeetsTheLeastPeakThatItNames) {
  for (int seed = 0; seed < 10; ++seed) {
    const auto table = RandomProblem(seed, {100, 300, 6, 5});
    Problem& problem = table->problem();
    const Options options = {.work_limit = 3'000'000};
    problem.usage_limit = 1;
    const Result refused = *Solve(problem, options);
    ASSERT_FALSE(refused.fits);
    problem.usage_limit = refused.peak_usage;
    EXPECT_TRUE(Solve(problem, options)->fits) << seed;
  }
}

TEST(SolverTest, EndsAtTheFirstPollThatSaysSo) {
  const auto table = RandomProblem(2, {200, 900, 8});
  for (const int last_poll : {1, 2, 7, 30}) {
    int polls = 0;
    const auto stop = [&] {
      return ++polls < last_poll ? absl::OkStatus() : absl::CancelledError();
    };
    table->problem().usage_limit = 100 * last_poll;
    EXPECT_EQ(
        Solve(table->problem(),
              {.relative_gap = 0, .work_limit = int64_t{1} << 60, .stop = stop})
            .status(),
        absl::CancelledError());
    EXPECT_EQ(polls, last_poll);
  }
}

TEST(SimplexTest, FindsTheOptimumAndItsDuals) {
  Effort effort({});
  // Two lines over a price: z <= 1 + 3p and z <= 5 - p, with p <= 10.
  const LinearOptimum optimum =
      MaximizeFirst({{{1, -3}, 1}, {{1, 1}, 5}, {{0, 1}, 10}}, effort);
  const auto near = [](double value) { return DoubleNear(value, 1e-12); };
  EXPECT_THAT(optimum.x, ElementsAre(near(4), near(1)));
  EXPECT_THAT(optimum.duals, ElementsAre(near(0.25), near(0.75), near(0)));
}

}  // namespace
}  // namespace shardplan::solver
