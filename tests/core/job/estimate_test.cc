// The search's estimates and bounds, against the price of the whole model.
#include "core/job/estimate.h"

#include <deque>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/job/layout_bounds.h"
#include "gtest/gtest.h"
#include "tests/core/support/jobs.h"

namespace shardplan {
namespace {

struct Case {
  std::string model_type;
  TrainerSpec trainer;
};

class EstimateTest : public testing::TestWithParam<Case> {
 protected:
  EstimateTest() : job_(JobOf(GetParam())), kinds_(job_) {
    // A step that is prime to the counts of values mixes all the fields.
    const std::vector<Layout> all = EveryLayout(job_);
    for (size_t i = 0; i < 80; ++i)
      layouts_.push_back(all[i * 1009 % all.size()]);
  }

  static Job JobOf(const Case& c) {
    JobQuery query = SmallJob(c.model_type);
    query.trainer = c.trainer;
    return SettleJob(query).value();
  }

  Sample SampleOf(const Layout& layout) const {
    return SampleLayout(job_, kinds_, layout, job_.Microbatches(layout) > 1,
                        BuiltinRules(), Stop())
        .value();
  }

  const Job job_;
  const SegmentKinds kinds_;
  std::vector<Layout> layouts_;
};

void ExpectEstimateIsPrice(const Job& job, const Layout& layout) {
  SCOPED_TRACE(FullText(layout));
  const SegmentKinds kinds(job);
  const auto microbatches = static_cast<int>(job.Microbatches(layout));
  const Sample sample =
      SampleLayout(job, kinds, layout, microbatches > 1, BuiltinRules(), Stop())
          .value();
  FlightMemo flights;
  int64_t work = 0;
  Estimator estimator(kinds, sample,
                      {microbatches, layout.pipeline, layout.virtual_stages},
                      flights, work);
  const Estimate estimate = estimator.Of(layout.stage_layers);
  const Candidate priced =
      PriceLayout(job, layout, BuiltinRules(), Stop()).value();
  EXPECT_NEAR(estimator.SecondsOf(estimate) / priced.step_seconds, 1, 1e-6);
  // Layers share their copies of small tables, which the estimate repeats.
  for (int stage = 0; stage < layout.pipeline; ++stage) {
    EXPECT_NEAR(estimate.peak_bytes[stage] /
                    static_cast<double>(priced.stages[stage].peak_memory_bytes),
                1, 1e-3);
  }
}

TEST_P(EstimateTest, IsThePrice) {
  for (const Layout& layout : layouts_) ExpectEstimateIsPrice(job_, layout);
}

TEST_P(EstimateTest, BoundsAreNoHigherAtAnyLevel) {
  LayoutBounds bounds(job_, kinds_, /*margin=*/0.05);
  std::deque<Sample> samples;
  layouts_.insert(layouts_.begin(), {.data = 4, .stage_layers = {3}});
  for (const Layout& layout : layouts_) {
    samples.push_back(SampleOf(layout));
    bounds.Learn(layout, job_.Microbatches(layout) > 1, samples.back());
  }
  int close = 0;
  for (const Layout& layout : layouts_) {
    SCOPED_TRACE(FullText(layout));
    const Candidate priced =
        PriceLayout(job_, layout, BuiltinRules(), Stop()).value();
    for (const Decided level : {Decided::kDense, Decided::kExperts,
                                Decided::kZero, Decided::kVirtualStages}) {
      const double seconds = bounds.Of(layout, level).seconds;
      EXPECT_LE(seconds, priced.step_seconds);
      EXPECT_LE(bounds.Of(layout, level).peak_bytes, priced.peak_memory_bytes);
      close += level == Decided::kZero && seconds > 0.8 * priced.step_seconds;
    }
  }
  EXPECT_GE(close, 10);
}

INSTANTIATE_TEST_SUITE_P(
    Jobs, EstimateTest,
    testing::Values(Case{"llama", {"megatron"}}, Case{"gemma2", {"torchtitan"}},
                    Case{"gpt2", {"megatron", false, false, "bfloat16", false}},
                    Case{"deepseek_v3", {"megatron"}},
                    Case{"llama", {"paddleformers"}},
                    Case{"deepseek_v3", {"shardplan"}}),
    [](const testing::TestParamInfo<Case>& info) {
      return info.param.model_type + "_" + info.param.trainer.name;
    });

TEST(SampleTest, OnlyTheExpertsPartsDependOnTheirDegrees) {
  const Job job = SettleJob(SmallJob("deepseek_v3")).value();
  const SegmentKinds kinds(job);
  const auto routed_layer = [&](int expert, PartName name) {
    return SampleLayout(job, kinds, {.data = 4, .expert = expert}, true,
                        BuiltinRules(), Stop())
        ->parts[name][kinds.of_segment[3]];
  };
  for (const PartName name : {kActivations, kWeights}) {
    EXPECT_EQ(routed_layer(1, name).lanes, routed_layer(4, name).lanes);
  }
  for (const PartName name : {kExpertActivations, kExpertWeights}) {
    EXPECT_NE(routed_layer(1, name).lanes, routed_layer(4, name).lanes);
  }
  EXPECT_EQ(routed_layer(4, kExpertWeights).parameters, 4 * 3 * 4096 * 4096);
}

TEST(LongEstimateTest, ExtendsTheScheduleToManyMicrobatches) {
  JobQuery query = SmallJob("llama");
  query.model["num_hidden_layers"] = 17.0;
  query.global_batch = 2048;
  const Job job = SettleJob(query).value();
  ExpectEstimateIsPrice(job, {.pipeline = 4,
                              .virtual_stages = 2,
                              .stage_layers = {0, 4, 1, 3, 4, 1, 3, 1}});
}

}  // namespace
}  // namespace shardplan
