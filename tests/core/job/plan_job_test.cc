#include "core/job/plan_job.h"

#include <cmath>
#include <functional>
#include <string>

#include "core/job/accuracy.h"
#include "core/job/layout_rules.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/support/jobs.h"

namespace shardplan {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

JobAnswer AnswerTo(const JobQuery& query) {
  return PlanJob(query, BuiltinRules(), Stop()).value();
}

std::string ErrorOf(const JobQuery& query) {
  return std::string(PlanJob(query, BuiltinRules(), Stop()).status().message());
}

TEST(PlanJobTest, SaysWhyALayoutIsImpossible) {
  const struct {
    const char* model_type;
    PartialLayout layout;
    const char *field, *why;
  } kCases[] = {
      {"llama", {.tensor = 0}, "tensor", "1 or more"},
      {"llama", {.zero = 4}, "zero", "0, 1, 2 and 3"},
      {"llama", {.tensor = 3}, "tensor", "4 attention heads"},
      {"llama", {.data = 4, .tensor = 2}, "data", "other degrees leave 2"},
      {"llama",
       {.data = 1, .tensor = 1, .context = 1, .pipeline = 2},
       "data",
       "devices, which is 4"},
      {"llama", {.data = 4, .micro_batch = 2}, "micro_batch", "batch of 4"},
      {"llama",
       {.pipeline = 1, .virtual_stages = 2},
       "virtual_stages",
       "pipeline of 2 or more"},
      {"llama",
       {.pipeline = 2, .virtual_stages = 2, .micro_batch = 4},
       "virtual_stages",
       "multiple of the pipeline's 2"},
      {"llama",
       {.pipeline = 2, .virtual_stages = 3},
       "virtual_stages",
       "at most 5"},
      {"llama",
       {.pipeline = 2, .virtual_stages = 300},
       "virtual_stages",
       "max_pipeline_chunks"},
      {"llama",
       {.pipeline = 2, .stage_layers = {1, 1, 1}},
       "stage_layers",
       "3 counts"},
      {"llama", {.stage_layers = {1, 1}}, "stage_layers", "model has 3"},
      {"llama",
       {.stage_layers = {1, 0, 1, 1}},
       "stage_layers[1]",
       "may have 0"},
      {"llama", {.expert = 2}, "expert", "no experts"},
      {"deepseek_v3", {.expert = 3}, "expert", "4 experts"},
      {"deepseek_v3", {.expert_tensor = 3}, "expert_tensor", "4096 hidden"},
      {"deepseek_v3", {.pipeline = 2, .expert = 4}, "expert", "2 devices of a"},
  };
  for (const auto& c : kCases) {
    JobQuery query = SmallJob(c.model_type);
    query.layout = c.layout;
    EXPECT_THAT(ErrorOf(query),
                StartsWith(std::string("layout.") + c.field + ": got"));
    EXPECT_THAT(ErrorOf(query), HasSubstr(c.why));
  }
}

TEST(PlanJobTest, SaysWhyAJobIsImpossible) {
  const struct {
    const char *model_type, *start;
    std::function<void(JobQuery&)> change;
  } kCases[] = {
      {"llama", "hardware.devices: got 0",
       [](JobQuery& q) { q.hardware.devices = 0; }},
      {"llama", "global_batch: got 0", [](JobQuery& q) { q.global_batch = 0; }},
      {"llama", "limit: got 101", [](JobQuery& q) { q.limit = 101; }},
      {"gpt2", "sequence_length: got 8192, but the model has learned",
       [](JobQuery& q) { q.sequence_length = 8192; }},
      {"llama", "layout: no layout of 7 devices",
       [](JobQuery& q) { q.hardware.devices = 7; }},
      {"llama", "layout.context: got 4, but twice that",
       [](JobQuery& q) { q.sequence_length = 12, q.layout.context = 4; }},
      {"llama", "layout.sequence_parallel: got true",
       [](JobQuery& q) {
         q.sequence_length = 6;
         q.layout = {.tensor = 4, .sequence_parallel = true};
       }},
      {"llama", "layout.micro_batch: got 131072 microbatches",
       [](JobQuery& q) {
         q.global_batch = 1 << 17;
         q.layout = {.data = 1, .micro_batch = 1};
       }},
      {"llama", "layout.tensor: got 2, but the vocabulary",
       [](JobQuery& q) { q.model["vocab_size"] = 1.0, q.layout.tensor = 2; }},
      {"llama", "layout.tensor: got 2, but it must divide the model's 3 key",
       [](JobQuery& q) {
         q.model["hidden_size"] = 768.0;
         q.model["num_attention_heads"] = 6.0;
         q.model["num_key_value_heads"] = 3.0;
         q.layout.tensor = 2;
       }},
      {"deepseek_v3", "layout.expert: got 2, but expert * expert_tensor is 2",
       [](JobQuery& q) {
         q.hardware.devices = 6;
         q.sequence_length = 48;
         q.layout = {
             .tensor = 1, .context = 3, .expert = 2, .expert_tensor = 1};
       }},
      {"llama", "measured.step_seconds: got nan",
       [](JobQuery& q) {
         q.measured = {{}, std::nan("")};
       }},
      {"llama", "measured.step_seconds: got 1e+06",
       [](JobQuery& q) {
         q.measured = {{}, 1e6};
       }},
      {"llama", "measured.layout.tensor: got 3",
       [](JobQuery& q) {
         q.measured = {{.tensor = 3}, 1};
       }},
  };
  for (const auto& c : kCases) {
    JobQuery query = SmallJob(c.model_type);
    c.change(query);
    EXPECT_THAT(ErrorOf(query), StartsWith(c.start));
  }
}

TEST(PlanJobTest, AFixedLayoutStaysEvenIfItCannotRun) {
  JobQuery query = SmallJob("llama", "torchtitan");
  const Layout layout = {.data = 2,
                         .pipeline = 2,
                         .stage_layers = {3, 0},
                         .zero = 1,
                         .sequence_parallel = true};
  query.layout = Fixed(layout);
  const JobAnswer answer = AnswerTo(query);
  ASSERT_EQ(answer.candidates.size(), 1);
  EXPECT_EQ(answer.candidates[0].layout, layout);
  EXPECT_FALSE(answer.candidates[0].runnable);

  query.layout = {};
  for (const Candidate& candidate : AnswerTo(query).candidates) {
    EXPECT_TRUE(candidate.runnable);
  }
}

TEST(PlanJobTest, DerivesRatesAndSentences) {
  JobQuery query = SmallJob("deepseek_v3");
  query.layout = {
      .data = 2, .tensor = 2, .expert = 4, .micro_batch = 1, .zero = 1};
  const JobAnswer answer = AnswerTo(query);
  const Candidate& best = answer.candidates[0];
  EXPECT_DOUBLE_EQ(best.tokens_per_second * best.step_seconds, 4 * 4096);
  EXPECT_NEAR(best.mfu * 4 * 989e12 / best.tokens_per_second /
                  (answer.model.matmul_flops_per_token +
                   answer.model.attention_flops_per_token),
              3, 0.01);
  EXPECT_THAT(
      best.parallelism,
      ElementsAre(
          StartsWith("Data parallelism over 2 devices, across nodes"),
          StartsWith("Tensor parallelism over 2 devices, within a node"),
          HasSubstr("each holds 1 of a layer's 4 experts")));
  EXPECT_THAT(answer.assumptions, Contains(HasSubstr("Routing is balanced")));
  EXPECT_FALSE(best.stages[0].memory_curve.empty());
  EXPECT_TRUE(answer.candidates.at(1).stages[0].memory_curve.empty());
}

TEST(PlanJobTest, AMeasurementScalesEveryTime) {
  JobQuery query = SmallJob("llama");
  query.layout = Fixed({.data = 2, .pipeline = 2, .stage_layers = {2, 1}});
  const Candidate plain = AnswerTo(query).candidates[0];
  query.measured = {{}, 3 * plain.step_seconds};
  const JobAnswer answer = AnswerTo(query);
  const Candidate& scaled = answer.candidates[0];
  EXPECT_DOUBLE_EQ(answer.calibration, 3);
  EXPECT_DOUBLE_EQ(scaled.step_seconds, 3 * plain.step_seconds);
  EXPECT_NEAR(
      scaled.cost.seconds() - scaled.hidden_seconds + scaled.idle_seconds,
      scaled.step_seconds, 1e-9);
  EXPECT_DOUBLE_EQ(scaled.time.sends.seconds(), 3 * plain.time.sends.seconds());
  EXPECT_DOUBLE_EQ(scaled.chunks[1].backward_seconds,
                   3 * plain.chunks[1].backward_seconds);
  EXPECT_DOUBLE_EQ(3 * scaled.mfu, plain.mfu);
  EXPECT_THAT(answer.assumptions, Contains(HasSubstr("far off")));
}

TEST(PlanJobTest, TheDevicesNeededAreTheFirstThatFit) {
  JobQuery query = SmallJob("llama");
  query.hardware.memory_bytes = int64_t{2} << 30;
  query.layout.pipeline = 1;
  const JobAnswer answer = AnswerTo(query);
  EXPECT_FALSE(answer.candidates[0].fits);
  ASSERT_GT(answer.devices_needed, 4);
  query.hardware.devices = answer.devices_needed;
  EXPECT_TRUE(AnswerTo(query).candidates[0].fits);
  query.hardware.devices /= 2;
  EXPECT_FALSE(AnswerTo(query).candidates[0].fits);

  query.hardware.devices = 4;
  query.layout = {.data = 4, .tensor = 1, .context = 1, .pipeline = 1};
  EXPECT_EQ(AnswerTo(query).devices_needed, 0);
}

TEST(PlanJobTest, TheDevicesNeededMayLieBetweenPowersOfTwo) {
  JobQuery query = SmallJob("llama");
  query.global_batch = 24;
  query.layout = {.tensor = 1, .context = 1, .pipeline = 1, .zero = 1};
  query.hardware.devices = 6;
  query.hardware.memory_bytes = int64_t{1} << 30;
  const int64_t least = AnswerTo(query).candidates[0].peak_memory_bytes;
  query.hardware.memory_bytes = least;
  while (MemoryBudget(SettleJob(query).value()) < least) {
    *query.hardware.memory_bytes += least / 1000;
  }
  query.hardware.devices = 4;
  EXPECT_EQ(AnswerTo(query).devices_needed, 6);
}

TEST(PlanJobTest, NodesAreFilledEvenlyUnlessTheirSizeIsGiven) {
  JobQuery query = SmallJob("llama");
  query.hardware = {.device = "gb200", .devices = 256};
  EXPECT_EQ(SettleJob(query)->device.devices_per_node, 64);
  query.hardware.devices_per_node = 72;
  EXPECT_EQ(SettleJob(query)->device.devices_per_node, 72);
}

TEST(PlanJobTest, TheFreeSearchGainsOnAPoorLayoutButNotOnAFixedOne) {
  JobQuery query = SmallJob("llama", "shardplan");
  query.with_requests = true;
  query.layout = {.data = 4, .recompute = LayerRecompute::kFull};
  const JobAnswer answer = AnswerTo(query);
  const JobAnswer::FreePlan& free = answer.free_plan.value();
  EXPECT_GT(free.gain, 0.02);
  EXPECT_NEAR(free.step_seconds / answer.candidates[0].step_seconds,
              1 - free.gain, 1e-9);
  EXPECT_EQ(
      PlanRequest(free.request.value(), BuiltinRules(), Stop())->seconds(),
      free.step_seconds);

  query.layout = Fixed(answer.candidates[0].layout);
  EXPECT_FALSE(AnswerTo(query).free_plan);
}

}  // namespace
}  // namespace shardplan
