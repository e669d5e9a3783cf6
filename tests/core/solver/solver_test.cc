#include "core/solver/solver.h"

#include <algorithm>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "core/solver/beam.h"
#include "core/solver/branching.h"
#include "core/solver/incumbent.h"
#include "core/solver/progress.h"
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

TEST(SolverTest, FillsEachRepeatedHingeUpToItsBend) {
  // Each of a part's four variables can save 1 by adding 2 to an excess of -4.
  // So two of them should, in every part, and no price of the hinge says which.
  constexpr int kParts = 64, kPerPart = 4;
  const std::vector<std::vector<double>> costs(kPerPart, {2, 1});
  const std::vector<double> excess = {-1, 1};
  const Weight hinged = {0, {{0, 1}}};
  Problem problem = {
      .moments = 1, .hinges = 1, .most_cost = 4 * kParts * kPerPart};
  for (int i = 0; i < kParts * kPerPart; ++i) {
    problem.variables.push_back({costs[i % kPerPart], {{&hinged, excess}}});
  }
  problem.evaluate = [&](const Values& values) {
    Outcome outcome = {.usage = {0}, .excesses = {0}};
    for (int first = 0; first < kParts * kPerPart; first += kPerPart) {
      double own = 0;
      for (int i = first; i < first + kPerPart; ++i) {
        outcome.cost += costs[0][values[i]];
        own += excess[values[i]];
      }
      outcome.excesses[0] += own;
      outcome.surcharge += std::max(own, 0.0);
    }
    outcome.cost += outcome.surcharge;
    return outcome;
  };
  const Result result = *Solve(problem, {.relative_gap = 0.02});
  EXPECT_LE(result.cost, 1.02 * 6 * kParts);
  EXPECT_NEAR(result.lower_bound, 6 * kParts, 0.02 * 6 * kParts);
  EXPECT_LE(result.lower_bound, 6 * kParts);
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

TEST(SolverTest, StopsLongBeforeTheLimitIfWorkDoesNotPay) {
  // Its relaxation is far too loose for any number of splits that is in reach.
  const auto table = RandomProblem(1, {200, 900, 8});
  Problem& problem = table->problem();
  const Result hurried = *Solve(problem, {.work_limit = 100'000'000});
  const double gap = (hurried.cost / hurried.lower_bound - 1) / 2;
  const Result result =
      *Solve(problem, {.relative_gap = gap, .work_limit = 4'000'000'000});
  EXPECT_GT(result.cost, (1 + gap) * result.lower_bound);
  EXPECT_LT(result.work, 2'000'000'000);
}

TEST(ProgressTest, StallsOnceTheGapHasStoodStillForLong) {
  constexpr int64_t kMillion = 1'000'000;
  const struct {
    const char* why;
    double wanted, first_gap, gap;
    int64_t first_work, work;
    bool stalls;
  } kCases[] = {
      {"little has been tried", 0.01, 0.011, 0.011, 10, 200, false},
      {"little is left to gain", 0.01, 0.011, 0.011, 10, 400, true},
      {"a wide gap is worth more work", 0.01, 0.2, 0.2, 10, 1400, false},
      {"but not any amount", 0.01, 0.2, 0.195, 10, 1600, true},
      {"a gain starts the wait again", 0.01, 0.2, 0.17, 10, 1600, false},
      {"large problems move slowly", 0.01, 0.02, 0.02, 9000, 12000, false},
      {"there is no choice yet", 0.01, kForbidden, kForbidden, 10, 9000, false},
      {"the optimum is wanted", 0, 0.011, 0.011, 10, 9000, false},
  };
  for (const auto& c : kCases) {
    Progress progress(c.wanted);
    progress.Note(c.first_work * kMillion, c.first_gap);
    progress.Note(c.work * kMillion, c.gap);
    EXPECT_EQ(progress.stalled(), c.stalls) << c.why;
  }
}

TEST(BeamTest, IsNeverWorseThanItsGuide) {
  int helped = 0;
  for (int seed = 0; seed < 20; ++seed) {
    const auto table = RandomProblem(seed, {40, 160, 4});
    Problem& problem = table->problem();
    Effort effort({});
    Relaxation relaxation(problem, effort);
    relaxation.Sweep(kForbidden);
    const auto cost = [&](const BeamResult& result) {
      return problem.evaluate(result.values).cost;
    };
    const BeamResult wide = BeamSearch(relaxation, 256, 0, effort);
    EXPECT_LE(cost(BeamSearch(relaxation, 1, 0, effort, {&wide.values})),
              cost(wide));
    helped += static_cast<int>(cost(BeamSearch(relaxation, 1, 0, effort)) >
                               cost(wide));
  }
  EXPECT_GT(helped, 10);
}

TEST(IncumbentTest, SplicesChoicesThatOverrunAtDifferentMoments) {
  // Each variable takes 1 at the first moment, or for more cost at the second.
  constexpr int kCount = 200;
  Problem problem = {.moments = 2};
  problem.evaluate = [](const Values& values) {
    const auto late =
        static_cast<double>(std::count(values.begin(), values.end(), 1));
    return Outcome{late, {kCount - late, late}};
  };
  Effort effort({});
  Incumbent incumbent(problem, {.limit = 110}, effort);
  incumbent.Splice(*incumbent.Try(Values(kCount, 1)),
                   *incumbent.Try(Values(kCount, 0)));
  EXPECT_EQ(incumbent.value(), 90);
}

TEST(BranchingTest, SplitsAHubBeforeAHeavierVariable) {
  for (const int spokes : {8, 40}) {
    std::vector<TableProblem::Node> nodes(2 + spokes, {{0, 0}, {0, 1}, {0, 1}});
    nodes[1].usage[1] = 1000;
    std::vector<TableProblem::Edge> edges;
    edges.reserve(spokes);
    for (int i = 0; i < spokes; ++i) {
      edges.push_back({0, 2 + i, Matrix(2, 2, {0, 1, 1, 0})});
    }
    TableProblem table(std::move(nodes), std::move(edges), kForbidden);
    Effort effort({});
    const Relaxation relaxation(table.problem(), effort);
    Values marked(2 + spokes);
    marked[SplitDomains(relaxation, relaxation.domains(), {}).variable] = 1;
    EXPECT_EQ(table.ByNode(marked)[spokes > 32 ? 0 : 1], 1) << spokes;
  }
}

TEST(MatrixTest, SkipsOnlyLinesThatShortestPathsMakeNeedless) {
  constexpr int kSize = 150;
  std::mt19937 random(1);
  std::vector<double> entries(size_t{kSize} * kSize);
  const auto at = [&](size_t i, size_t j) -> double& {
    return entries[i * kSize + j];
  };
  for (double& entry : entries) {
    entry =
        random() % 20 == 0 ? static_cast<double>(random() % 50) : kForbidden;
  }
  for (int i = 0; i < kSize; ++i) at(i, i) = 0;
  for (int via = 0; via < kSize; ++via) {
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < kSize; ++j) {
        at(i, j) = std::min(at(i, j), at(i, via) + at(via, j));
      }
    }
  }
  const Matrix plain(kSize, kSize, entries);
  const Matrix paths = Matrix::OfShortestPaths(kSize, entries);
  const std::vector<double> wanted(kSize);
  int64_t plain_work = 0, paths_work = 0;
  for (int round = 0; round < 100; ++round) {
    std::vector<double> in(kSize), want(kSize), got(kSize);
    for (double& cost : in) {
      cost = random() % 5 == 0
                 ? kForbidden
                 : static_cast<double>(random() % (1 + 10 * round));
    }
    const auto view =
        round % 2 == 0 ? &Matrix::RowsToColumns : &Matrix::ColumnsToRows;
    const double scale = round % 3 == 0 ? 1 : 0.5;
    plain_work +=
        (plain.*view)().MinPlus(in.data(), scale, wanted.data(), want.data());
    paths_work +=
        (paths.*view)().MinPlus(in.data(), scale, wanted.data(), got.data());
    EXPECT_EQ(got, want) << round;
  }
  EXPECT_LT(paths_work, plain_work);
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
