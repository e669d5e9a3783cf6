// The lower bound is true only if the problem's variables and terms never state
// more than a plan really costs. Exhaustive search shows that on tiny graphs,
// and this on a whole model.
#include <random>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "core/search/formulation.h"
#include "core/solver/beam.h"
#include "core/solver/relaxation.h"
#include "core/solver/solver.h"
#include "gtest/gtest.h"
#include "tests/core/support/transformer.h"

namespace shardplan {
namespace {

using solver::kForbidden;

double TermAt(const solver::Term& term, const solver::Values& values) {
  std::vector<std::vector<double>> messages;
  std::vector<const double*> rows;
  for (const auto& [variable, labels, count] : term.ports()) {
    messages.emplace_back(count, kForbidden)[labels[values[variable]]] = 0;
    rows.push_back(messages.back().data());
  }
  std::vector<double> least(messages[0].size()), scratch;
  term.Minimize(0, rows, least.data(), scratch);
  const solver::Port& first = term.ports()[0];
  return least[first.labels[values[first.variable]]];
}

// The terms already have these multipliers.
double Stated(const solver::Problem& problem, const solver::Values& values,
              const solver::Multipliers& multipliers) {
  double sum = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    sum += problem.variables[i].costs[values[i]];
    for (const auto& [weight, costs] : problem.variables[i].hinged) {
      sum += (weight->At(multipliers) - weight->base) * costs[values[i]];
    }
    for (const auto& [interval, usage] : problem.variables[i].loads) {
      sum += multipliers.Over(interval) * usage[values[i]];
    }
  }
  for (const auto& term : problem.terms) sum += TermAt(*term, values);
  return sum;
}

// Of the values that stand for the same plan, those with the late bits and
// proxies that suit it. The solver only suggests them: the test adds them up.
solver::Values BestTwin(Formulation& formulation, const solver::Values& values,
                        const solver::Multipliers& multipliers) {
  solver::Effort effort(nullptr);
  solver::Relaxation relaxation(formulation.problem(), effort);
  solver::Domains twins;
  for (size_t i = 0; i < values.size(); ++i) {
    const int options = formulation.builder().option_counts()[i];
    for (int value = 0;
         value < std::ssize(formulation.problem().variables[i].costs);
         ++value) {
      twins.push_back(value % options == values[i] % options);
    }
  }
  relaxation.Restrict(twins);
  relaxation.SetMultipliers(multipliers);
  relaxation.Sweep(kForbidden);
  return solver::BeamSearch(relaxation, /*width=*/4, /*cost_scale=*/0, effort)
      .values;
}

void ExpectBounded(const Model& model, bool counts_memory,
                   Schedule schedule = {}) {
  const ProcessMesh mesh = model.Mesh();
  const Pricing pricing = {Cluster::Create(mesh, model.cluster).value()};
  RuleBook rules(BuiltinRules());
  const Program program = MakeStep(model.query.graph, {model.query.training},
                                   schedule, rules, {}, {})
                              .value();
  const Timeline timeline(program);
  WorkMeter meter("graph", kMaxGraphWork, pricing.stop);
  const PlanContext context = {mesh,  pricing, program,     timeline,
                               false, meter,   pricing.stop};
  Space space(context, meter);
  ASSERT_EQ(space.Build(), absl::OkStatus());
  Formulation formulation(context, space, {.counts_memory = counts_memory});
  // Readers that can be replayed are not aligned, but are split all the same.
  ASSERT_TRUE(formulation.can_align() || model.query.training->recompute);
  solver::Problem& problem = formulation.problem();
  // Wholly random values share hardly any copy, so most start from a good plan.
  const solver::Values good = solver::Solve(problem, {}).value().values;

  constexpr unsigned kChangedOf64[] = {0, 1, 4, 16, 64};
  constexpr int kSeeds = 20;
  double mean_share = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    std::mt19937 random(seed);
    solver::Values values = good;
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t count = problem.variables[i].costs.size();
      // Variables with few values choose how long copies are held.
      if (random() % 64 < kChangedOf64[seed % 5] ||
          (counts_memory && count <= 4)) {
        values[i] = static_cast<int>(random() % count);
      }
    }
    const solver::Outcome outcome = problem.evaluate(values);

    // Memory weighs about as much as time, at many moments or at a few.
    std::vector<double> by_moment(problem.moments);
    const int charged = seed < kSeeds / 2 ? problem.moments : 3;
    for (int i = 0; counts_memory && i < charged; ++i) {
      const size_t at = random() % by_moment.size();
      const double multiplier = outcome.cost / outcome.usage[at] / charged;
      by_moment[at] += multiplier;
    }
    std::vector<double> prices(problem.hinges);
    for (double& price : prices) price = static_cast<double>(random() % 8) / 8;
    const solver::Multipliers multipliers(by_moment, prices);

    const solver::Values twin = BestTwin(formulation, values, multipliers);
    // Only a replay makes a twin another plan, which is then no worse at these
    // multipliers.
    const auto charge = [&](const solver::Outcome& of) {
      return absl::c_inner_product(by_moment, of.usage,
                                   of.cost - of.surcharge) +
             absl::c_inner_product(prices, of.excesses, 0.0);
    };
    const double real =
        std::min(charge(outcome), charge(problem.evaluate(twin)));
    if (!model.query.training->recompute) {
      ASSERT_EQ(problem.evaluate(twin).cost, outcome.cost);
      ASSERT_EQ(problem.evaluate(twin).usage, outcome.usage);
    }
    const double stated = Stated(problem, twin, multipliers);
    EXPECT_LE(stated, real * (1 + solver::kRounding));
    mean_share += stated / real / kSeeds;
  }
  // Terms may miss some of a view's memory. If they stated far less, the bound
  // would be true, and of no use.
  EXPECT_GE(mean_share, 0.98);
}

TEST(BoundTest, TermsNeverStateMoreTime) {
  // All the readers of this table then share one reshard, and split its cost.
  ExpectBounded(Transformer(32).Pin("rotary", Placed({{0}, {}, {}})),
                /*counts_memory=*/false);
}

TEST(BoundTest, TermsNeverStateMoreTimeAndMemory) {
  ExpectBounded(Transformer(32), /*counts_memory=*/true);
}

TEST(BoundTest, HoldsForTheWholeTrainingStep) {
  Model model = Transformer(8);
  Training& training = model.query.training.value();
  training.compute_dtype = DType::kBFloat16;
  training.recompute = training.overlap = true;
  ExpectBounded(model, /*counts_memory=*/true,
                {.microbatches = 6, .stages = 4, .stage = 1});
}

TEST(BoundTest, HoldsForViewsOfViewsAndRepeatedOperands) {
  Model model = {.mesh = {2, 4}, .cluster = {}};
  model.Input("x0", {4096, 4096}).Parameter("w", {4096, 4096});
  for (int i = 0; i < 100; ++i) {
    const auto node = [&](absl::string_view line,
                          std::vector<Attr> attrs = {}) {
      model.Node(absl::Substitute(line, i, i + 1), std::move(attrs));
    };
    node("t$0 = transpose(x$0)", {{"perm", IntList{1, 0}}});
    node("u$0 = transpose(t$0)", {{"perm", IntList{1, 0}}});
    node("a$0 = matmul(u$0, u$0)");
    node("b$0 = matmul(a$0, w)");
    node("c$0 = add(b$0, t$0)");
    node("x$1 = multiply(c$0, x$0)");
  }
  ExpectBounded(model.TrainOn("x100"), /*counts_memory=*/true);
}

}  // namespace
}  // namespace shardplan
