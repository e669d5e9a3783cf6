// Compares a pipeline's plan and bound with trying every split, every placement
// of what the stages exchange, and every plan of each stage.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/substitute.h"
#include "core/program/stage_graph.h"
#include "core/rules/registry.h"
#include "core/search/stage_planner.h"
#include "tests/core/search/exhaustive.h"
#include "tests/core/search/random_model.h"

namespace shardplan {
namespace {

using ::testing::ElementsAre;

constexpr double kNothing = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1e-8;
constexpr int kStageDim = 1;

// One way to run the pipeline: each stage's frontier.
using Frontiers = std::vector<std::vector<Optima::Point>>;

class Pipelines {
 public:
  explicit Pipelines(const Model& model)
      : training_(model.query.training.value()),
        schedule_{training_.microbatches,
                  static_cast<int>(model.mesh[kStageDim]),
                  training_.pipeline->virtual_stages},
        mesh_(ProcessMesh::Create({model.mesh[0], 1}).value()),
        pricing_{Cluster::Create(model.Mesh(), model.cluster).value()},
        rules_(BuiltinRules()),
        planner_(mesh_, rules_, model.query, pricing_,
                 pricing_.cluster.GroupOf(model.Mesh(), {kStageDim})),
        options_{training_},
        whole_(
            MakeStep(model.query.graph, options_, {}, rules_, {}, {}).value()),
        cutter_(model.query.graph, options_, whole_) {}

  // Returns false if there are too many plans to try.
  bool TryAll() {
    Split split;
    for (const int count : training_.pipeline->chunk_segments) {
      split.push_back(count + (split.empty() ? 0 : split.back()));
    }
    return Extend(split);
  }

  std::set<int64_t> Budgets() const {
    std::set<int64_t> budgets = {0};
    for (const Frontiers& way : ways_) {
      for (const auto& frontier : way) {
        for (const Optima::Point& point : frontier)
          budgets.insert(point.peak_bytes);
      }
    }
    return budgets;
  }

  // By the formula, which is what the bound is on.
  double LeastSeconds(int64_t budget) const {
    double least = kNothing;
    for (const Frontiers& way : ways_) {
      double most = 0, sum = 0;
      for (const auto& frontier : way) {
        double seconds = kNothing;
        for (const Optima::Point& point : frontier) {
          if (budget == 0 || point.peak_bytes <= budget)
            seconds = point.seconds;
        }
        most = std::max(most, seconds / schedule_.Length());
        sum += seconds / schedule_.Length();
      }
      if (most != kNothing)
        least = std::min(least, StepSeconds(schedule_, most, sum));
    }
    return least;
  }

 private:
  bool Extend(Split split) {
    const int chunks = schedule_.stages * schedule_.chunks;
    if (std::ssize(split) == chunks)
      return split.back() < cutter_.segments() || TrySplit(split);
    split.push_back(split.empty() ? 0 : split.back());
    while (++split.back() <= cutter_.segments()) {
      if (!Extend(split)) return false;
    }
    return true;
  }

  bool TrySplit(const Split& split) {
    std::vector<StageGraph> stages(schedule_.stages);
    // What must lie alike: by tensor and receiver, each end's way to pin it.
    std::map<std::pair<int, int>,
             std::vector<std::function<void(const DistAttr&)>>>
        ends;
    for (int index = 0; index < schedule_.stages; ++index) {
      StageGraph& stage = stages[index] =
          cutter_.Cut(split, schedule_.stages, index);
      for (size_t i = 0; i < stage.inputs.size(); ++i) {
        Graph::Input& input = stage.graph.inputs[i];
        const auto [tensor, chunk] = stage.inputs[i];
        if (input.received_by == kNone &&
            (input.tied_stages == 0 || input.pinned))
          continue;
        ends[{tensor, input.tied_stages > 0 ? kNone : chunk}].push_back(
            [&input](const DistAttr& at) {
              input.pinned = true;
              input.tensor.dist_attr = at;
            });
      }
      for (size_t i = 0; i < stage.outputs.size(); ++i) {
        Graph::Output& output = stage.graph.outputs[i];
        if (!output.sent) continue;
        ends[{stage.outputs[i].tensor, stage.outputs[i].chunk}].push_back(
            [&output](const DistAttr& at) { output.pin = {at}; });
      }
    }
    if (ends.size() > 3) return false;
    const std::vector<DistAttr> all = {Placed({{}, {}}), Placed({{0}, {}}),
                                       Placed({{}, {0}})};
    int ways = 1;
    for (size_t i = 0; i < ends.size(); ++i) ways *= 3;
    for (int way = 0; way < ways; ++way) {
      int digits = way;
      for (const auto& [key, pins] : ends) {
        for (const auto& pin : pins) pin(all[digits % 3]);
        digits /= 3;
      }
      if (!TryStages(stages)) return false;
    }
    return true;
  }

  bool TryStages(const std::vector<StageGraph>& stages) {
    Frontiers& way = ways_.emplace_back();
    Schedule schedule = schedule_;
    for (const StageGraph& stage : stages) {
      std::optional<Optima> optima;
      EXPECT_EQ(planner_.With(
                    stage.graph, stage.options, schedule, /*budget=*/0,
                    [&](const PlanContext& context) {
                      optima = SearchExhaustively(context, /*most_plans=*/3000);
                      return absl::OkStatus();
                    }),
                absl::OkStatus());
      if (!optima || optima->frontier.empty()) return false;
      way.push_back(optima->frontier);
      ++schedule.stage;
    }
    return true;
  }

  const Training& training_;
  const Schedule schedule_;
  const ProcessMesh mesh_;
  const Pricing pricing_;
  RuleBook rules_;
  StagePlanner planner_;
  const StepOptions options_;
  const Program whole_;
  const StageCutter cutter_;
  std::vector<Frontiers> ways_;
};

Model RandomPipeline(int seed, int stages, int chunks, int features) {
  const Family family = {
      "", {2}, true, 3 + chunks / 2, 0, false, features | kOutputGradients};
  Model model = RandomModel(family, seed).Make();
  model.mesh.push_back(stages);
  model.cluster.links.push_back({400, 0.01});
  Training& training = model.query.training.value();
  training.microbatches =
      (features & kAccumulation) != 0 ? stages * (1 + seed % 3) : 1;
  training.pipeline = {kStageDim, chunks};
  if (chunks > 1) training.pipeline->chunk_segments.assign(family.nodes, 1);
  for (int node = 0; node < family.nodes; ++node) {
    model.query.graph.nodes[node].scope = absl::StrCat("layer.", node);
  }
  return model;
}

// The stages' own time by the formula. Running the schedule may take longer.
double ByFormula(const Plan& plan, const Schedule& schedule) {
  double most = 0, sum = 0;
  for (const Plan& stage : plan.pipeline->plans) {
    most = std::max(most, stage.time.Amortized(schedule));
    sum += stage.time.Amortized(schedule);
  }
  return StepSeconds(schedule, most, sum);
}

TEST(PipelineTest, AgreesWithExhaustiveSearch) {
  const struct {
    int stages, chunks, features, graphs;
  } kCases[] = {{2, 1, 0, 8},
                {2, 1, kAccumulation, 8},
                {3, 1, kAllFeatures, 6},
                {2, 2, kAccumulation, 4}};
  for (const auto& c : kCases) {
    int cases = 0, optimal = 0;
    for (int seed = 0, graphs = 0; graphs < c.graphs; ++seed) {
      SCOPED_TRACE(
          absl::StrCat(c.stages, " stages of ", c.chunks, ", seed ", seed));
      Model model = RandomPipeline(seed, c.stages, c.chunks, c.features);
      Pipelines all(model);
      if (!all.TryAll()) continue;
      ++graphs;
      for (const int64_t budget : all.Budgets()) {
        SCOPED_TRACE(absl::StrCat("budget ", budget));
        Model asked = model;
        asked.cluster.memory_bytes = budget;
        const absl::StatusOr<Plan> plan = asked.Try();
        const double least = all.LeastSeconds(budget);
        cases += static_cast<int>(least != kNothing);
        if (!plan.ok()) {
          EXPECT_TRUE(absl::IsFailedPrecondition(plan.status()))
              << plan.status();
          EXPECT_EQ(least, kNothing);
          continue;
        }
        const double seconds = ByFormula(
            *plan, {model.query.training->microbatches, c.stages, c.chunks});
        EXPECT_LE(plan->lower_bound_seconds.value(), least * (1 + kRounding));
        EXPECT_GE(seconds, least * (1 - kRounding));
        EXPECT_GE(plan->seconds(), seconds * (1 - kRounding));
        EXPECT_TRUE(budget == 0 || plan->peak_memory_bytes <= budget);
        // Stages settle their boundaries in turn, which may cost a reshard.
        const bool is_optimal = seconds <= least * (1 + kRounding);
        EXPECT_TRUE(is_optimal || plan->gap_missed);
        optimal += static_cast<int>(is_optimal);
      }
    }
    EXPECT_GE(optimal, 0.8 * cases);
  }
}

// A layer for each width, on stages of one process each.
Model Chain(const std::vector<int64_t>& widths, int stages) {
  Model model = {.mesh = {1, stages}, .cluster = {}};
  model.Input("x0", {1024, 1024});
  for (size_t i = 0; i < widths.size(); ++i) {
    const std::string scope = absl::StrCat("layer.", i);
    model.Parameter(absl::StrCat("w", i), {1024, widths[i]});
    model.Node(absl::Substitute("y$0 = matmul(x$0, w$0)", i)).In(scope);
    model
        .Node(absl::Substitute("x$1 = matmul(y$0, w$0)", i, i + 1),
              {{"transpose_y", true}})
        .In(scope);
  }
  model.TrainOn(absl::StrCat("x", widths.size()))
      .In(model.query.graph.nodes.end()[-2].scope);
  model.query.training->microbatches = 64;
  model.query.training->pipeline = {kStageDim};
  model.query.relative_gap = 0.01;
  return model;
}

TEST(PipelineTest, SplitsEqualLayersEvenlyAmongManyStages) {
  const Plan plan = Chain(std::vector<int64_t>(192, 1024), 48).Try().value();
  EXPECT_FALSE(plan.gap_missed);
  for (const Plan::Pipeline::Chunk& chunk : plan.pipeline->chunks) {
    EXPECT_EQ(chunk.segment_count, 4);
  }
}

TEST(PipelineTest, GivesAHeavyLayerAStageOfItsOwn) {
  const Plan plan = Chain({4096, 4096, 4096, 4096, 16384}, 2).Try().value();
  EXPECT_EQ(plan.pipeline->chunks[0].segment_count, 4);
}

TEST(PipelineTest, ReturnsACastWeightsGradientInFloat32) {
  Model model = {.mesh = {2, 2}};
  model.Input("x", {4, 4}, DType::kBFloat16).Parameter("w", {4, 4});
  model.Node("c = cast(w)", {{"dtype", absl::string_view("bfloat16")}})
      .In("layer.0");
  model.Node("y = matmul(x, c)").In("layer.0");
  model.Node("t = transpose(c)", {{"perm", IntList{1, 0}}}).In("layer.1");
  model.Node("z = matmul(y, t)").In("layer.1").TrainOn("z").In("layer.1");
  model.query.training->pipeline = {kStageDim};
  const Plan plan = model.Try().value();
  std::set<std::string> wide;
  for (const Plan& stage : plan.pipeline->plans) {
    for (int node = 0; node < std::ssize(stage.nodes); ++node) {
      const TensorSpecs& results = stage.StrategyOf(node).answer.outputs;
      for (size_t i = 0; i < results.size(); ++i) {
        if (results[i].absent || results[i].dtype != DType::kFloat32) continue;
        wide.insert(stage.nodes[node].node.outputs[i]);
      }
    }
  }
  EXPECT_THAT(
      wide, ElementsAre("c@GRAD", "c@GRAD.0", "c@GRAD.1", "t@GRAD", "w@GRAD"));
}

std::string Order(const Schedule& schedule) {
  std::string order;
  for (int turn = 0; turn < schedule.PassCount(); ++turn) {
    const auto [backward, chunk] = schedule.At(turn);
    order += static_cast<char>((backward ? 'A' : 'a') + chunk);
  }
  return order;
}

TEST(ScheduleTest, RunsOneForwardThenOneBackward) {
  EXPECT_EQ(Order({.microbatches = 4, .stages = 3}), "aaaAaAAA");
  EXPECT_EQ(Order({.microbatches = 4, .stages = 3, .stage = 2}), "aAaAaAaA");
  EXPECT_EQ(Order({.microbatches = 4, .stages = 2, .chunks = 2}),
            "aabbaBaBbAbABBAA");
}

TEST(ScheduleTest, EarlierStagesHoldMoreMicrobatches) {
  for (const auto& [stage, others] : {std::pair(0, 3), std::pair(3, 0)}) {
    const Schedule schedule = {
        .microbatches = 100, .stages = 4, .stage = stage};
    EXPECT_THAT(schedule.OthersInFlight()[0][0], ElementsAre(others));
  }
}

// The terms go by the first state. By a lopsided one, the search would move all
// its memory to the chunk that has the fewest microbatches in it.
TEST(ScheduleTest, ListsTheMostEvenStateFirst) {
  const Schedule schedule = {
      .microbatches = 32, .stages = 16, .chunks = 2, .stage = 8};
  const std::vector<Schedule::Counts> states = schedule.OthersInFlight()[1];
  EXPECT_THAT(states[0], ElementsAre(15, 14));
  EXPECT_THAT(states, ::testing::Contains(ElementsAre(29, 0)));
}

TEST(ScheduleTest, EqualStagesTakeAsLongAsTheFormulaSays) {
  for (const int chunks : {1, 2, 3}) {
    const Schedule schedule = {
        .microbatches = 8, .stages = 4, .chunks = chunks};
    const StageTime time = {std::vector(chunks, 6.0 / chunks),
                            std::vector(chunks, 12.0 / chunks)};
    EXPECT_DOUBLE_EQ(RunSchedule(schedule, std::vector(4, time)),
                     18 * (8 + 3.0 / chunks));
    EXPECT_DOUBLE_EQ(StepSeconds(schedule, 18, 4 * 18),
                     18 * (8 + 3.0 / chunks));
  }
}

}  // namespace
}  // namespace shardplan
