// tests/trainers takes these configs to the real trainers.
#include "core/job/trainers.h"

#include <string>
#include <utility>

#include "absl/strings/str_split.h"
#include "core/job/hf_config.h"
#include "core/job/layout_rules.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace shardplan {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

// Of the type's default sizes, except for `keys`.
Job JobOf(const char* trainer, const char* type, HfConfig keys = {}) {
  keys.emplace("model_type", type);
  return {.model = ReadHfConfig(keys).value(),
          .device = {.devices_per_node = 8},
          .sequence_length = 1024,
          .global_batch = 16,
          .trainer = SettleTrainer({.name = trainer}).value()};
}

Job PaddleJobWith(TrainerSpec switches, HfConfig keys = {}) {
  Job job = JobOf("paddleformers", "llama", std::move(keys));
  switches.name = "paddleformers";
  job.trainer = SettleTrainer(switches).value();
  return job;
}

std::string Config(const Job& job, Layout layout) {
  if (layout.stage_layers.empty()) {
    layout.stage_layers =
        EvenStageLayers(static_cast<int>(job.model.layers.size()),
                        layout.pipeline * layout.virtual_stages);
  }
  return ConfigFor(job, layout);
}

TEST(TrainersTest, DefaultsAreTheTrainersOwn) {
  const Trainer megatron = SettleTrainer({}).value();
  EXPECT_EQ(TrainerName(megatron.name), "megatron");
  EXPECT_TRUE(megatron.overlap_tensor_parallel);
  for (const char* name : {"torchtitan", "shardplan"}) {
    const Trainer trainer = SettleTrainer({.name = name}).value();
    EXPECT_EQ(TrainerName(trainer.name), name);
    EXPECT_TRUE(trainer.overlap_data_parallel && trainer.fused);
    EXPECT_FALSE(trainer.overlap_tensor_parallel);
    EXPECT_EQ(trainer.gradient_dtype, DType::kFloat32);
  }
  const Trainer paddle = SettleTrainer({.name = "paddleformers"}).value();
  EXPECT_EQ(TrainerName(paddle.name), "paddleformers");
  EXPECT_TRUE(paddle.overlap_data_parallel);
  EXPECT_FALSE(paddle.overlap_tensor_parallel || paddle.fused);
}

TEST(TrainersTest, TheRequestOverridesDefaults) {
  const Trainer trainer =
      SettleTrainer({"megatron", false, false, "bfloat16", false}).value();
  EXPECT_FALSE(trainer.overlap_data_parallel ||
               trainer.overlap_tensor_parallel || trainer.fused);
  EXPECT_EQ(trainer.gradient_dtype, DType::kBFloat16);
}

TEST(TrainersTest, ErrorsNameTheField) {
  EXPECT_THAT(std::string(SettleTrainer({.name = "nemo"}).status().message()),
              StartsWith("trainer.name: got 'nemo', but"));
  EXPECT_THAT(
      std::string(
          SettleTrainer({.gradient_dtype = "float16"}).status().message()),
      StartsWith("trainer.gradient_dtype: got 'float16', but"));
  EXPECT_THAT(std::string(ReadHfConfig({{"model_type", "llama"},
                                        {"rope_scaling.factor", "big"}})
                              .status()
                              .message()),
              StartsWith("model.rope_scaling.factor: got 'big', but"));
}

TEST(TrainersTest, SaysWhyALayoutCannotRun) {
  const Job titan = JobOf("torchtitan", "llama");
  const Job titan_experts = JobOf("torchtitan", "mixtral");
  const Job paddle = JobOf("paddleformers", "llama");
  const Job paddle_experts = JobOf("paddleformers", "deepseek_v3");
  const Job qwen = JobOf("paddleformers", "qwen3");
  const struct {
    absl::string_view want;
    Job job;
    Layout refused, taken;
  } kCases[] = {
      {"only with sequence parallelism",
       JobOf("megatron", "mixtral"),
       {.tensor = 2},
       {.tensor = 2, .sequence_parallel = true}},
      {"only with fused attention",
       JobOf("megatron", "llama", {{"attn_implementation", "eager"}}),
       {.context = 2},
       {.data = 2}},
      {"the 6 hidden units",
       JobOf("megatron", "llama", {{"intermediate_size", 6.0}}),
       {.tensor = 4},
       {.tensor = 2}},
      {"no ZeRO-1", titan, {.zero = 1}, {.zero = 2}},
      {"context parallelism only at",
       titan,
       {.context = 2},
       {.context = 2, .zero = 3}},
      {"multiple of 128 tokens",
       titan,
       {.context = 16, .zero = 3},
       {.context = 8, .zero = 3}},
      {"as many microbatches",
       titan,
       {.pipeline = 4, .micro_batch = 8},
       {.pipeline = 4, .micro_batch = 4}},
      {"tied head", JobOf("torchtitan", "gemma2"), {.pipeline = 2}, {}},
      {"50257 tokens", JobOf("torchtitan", "gpt2"), {.tensor = 2}, {}},
      {"8 key and value heads",
       JobOf("torchtitan", "mistral"),
       {.tensor = 16},
       {.tensor = 8}},
      {"an expert's hidden units", titan_experts, {.expert_tensor = 2}, {}},
      {"at least the tensor degree",
       titan_experts,
       {.tensor = 2},
       {.tensor = 2, .expert = 2}},
      {"among data devices only at",
       titan_experts,
       {.data = 2, .expert = 2},
       {.data = 2, .expert = 2, .zero = 2}},
      {"no context parallelism", paddle, {.context = 2}, {}},
      {"every other matmul",
       paddle,
       {.recompute = LayerRecompute::kSelective},
       {.recompute = LayerRecompute::kFull}},
      {"whole to one device",
       paddle,
       {.data = 2, .zero = 2},
       {.data = 2, .zero = 3}},
      {"ZeRO-3 only",
       paddle,
       {.data = 2, .tensor = 2, .zero = 3, .sequence_parallel = true},
       {.data = 2, .tensor = 2, .zero = 1, .sequence_parallel = true}},
      {"ZeRO-3 only",
       paddle,
       {.data = 2, .pipeline = 2, .zero = 3},
       {.data = 2, .pipeline = 2, .zero = 1}},
      {"ZeRO-3 only", paddle, {.zero = 3}, {.zero = 1}},
      {"not for Qwen", qwen, {.data = 2, .zero = 3}, {.data = 2, .zero = 1}},
      {"float32 gradients",
       PaddleJobWith({.gradient_dtype = "bfloat16"}),
       {.data = 2, .zero = 1},
       {.data = 2, .zero = 3}},
      {"outside the pipeline's",
       PaddleJobWith({.overlap_data_parallel = false}),
       {.data = 2, .pipeline = 2},
       {.data = 2, .tensor = 2, .sequence_parallel = true}},
      {"overlap_data_parallel must be false",
       paddle,
       {.data = 2},
       {.tensor = 2, .sequence_parallel = true}},
      {"needs ZeRO-1",
       paddle_experts,
       {.data = 2, .expert = 2},
       {.data = 2, .expert = 2, .zero = 1}},
      {"3 or more ranks",
       paddle,
       {.pipeline = 2, .virtual_stages = 2},
       {.pipeline = 4, .virtual_stages = 2}},
      {"twice as many microbatches",
       paddle,
       {.pipeline = 4, .virtual_stages = 2, .micro_batch = 4},
       {.pipeline = 4, .virtual_stages = 2, .micro_batch = 2}},
      {"but for the last",
       paddle,
       {.pipeline = 4, .virtual_stages = 3},
       {.pipeline = 4, .virtual_stages = 4}},
      {"but for the last",
       paddle,
       {.pipeline = 3, .virtual_stages = 2, .stage_layers = {5, 5, 5, 5, 5, 7}},
       {.pipeline = 3,
        .virtual_stages = 2,
        .stage_layers = {6, 6, 6, 6, 6, 2}}},
      {"Qwen's stages", qwen, {.pipeline = 3}, {.pipeline = 4}},
      {"Qwen's stages",
       qwen,
       {.pipeline = 2, .stage_layers = {17, 15}},
       {.pipeline = 2, .stage_layers = {16, 16}}},
      {"whole nodes",
       paddle_experts,
       {.data = 16, .pipeline = 2, .expert = 4, .zero = 1},
       {.data = 16, .pipeline = 2, .expert = 8, .zero = 1}},
      {"an expert's hidden units", paddle_experts, {.expert_tensor = 2}, {}},
      {"at least the tensor",
       paddle_experts,
       {.tensor = 2, .sequence_parallel = true},
       {.tensor = 2, .expert = 2, .sequence_parallel = true}},
      {"Without sequence parallelism",
       paddle,
       {.tensor = 2},
       {.tensor = 2, .sequence_parallel = true}},
      {"q_lora_rank",
       JobOf("paddleformers", "deepseek_v3",
             {{"q_lora_rank", std::monostate()}}),
       {.tensor = 2, .expert = 2, .sequence_parallel = true},
       {}},
      {"stage2",
       JobOf("paddleformers", "llama"),
       {.context = 2, .zero = 2},
       {}},
      {"8 key and value heads",
       JobOf("paddleformers", "mistral"),
       {.tensor = 16, .sequence_parallel = true},
       {.tensor = 8, .sequence_parallel = true}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.want);
    EXPECT_THAT(WhyNotRunnable(c.job, c.refused).value_or(""),
                HasSubstr(std::string(c.want)));
    EXPECT_THAT(Config(c.job, c.refused),
                StartsWith("# This layout cannot be run."));
    EXPECT_EQ(WhyNotRunnable(c.job, c.taken), std::nullopt);
  }
}

TEST(TrainersTest, ConfigsSwitchOnWhatWasPriced) {
  const Job megatron = JobOf("megatron", "llama");
  const Job titan = JobOf("torchtitan", "llama");
  const Job paddle = JobOf("paddleformers", "llama");
  const Job bridge = JobOf("shardplan", "llama");
  const struct {
    absl::string_view why;
    Job job;
    Layout layout;
    const char *has, *lacks;
  } kCases[] = {
      {"even stages need no string",
       megatron,
       {.pipeline = 2, .virtual_stages = 2, .stage_layers = {8, 8, 8, 8}},
       "--num-virtual-stages-per-pipeline-rank 2",
       "-layout"},
      {"the string excludes the flag for virtual stages",
       megatron,
       {.pipeline = 2, .virtual_stages = 2, .stage_layers = {0, 1, 31, 0}},
       "'E|t|t*31|L'",
       "virtual"},
      {"a long string counts equal stages",
       megatron,
       {.pipeline = 17,
        .stage_layers = {2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 1, 1}},
       "'Et*2|(t*2|)*14t|tL'",
       "virtual"},
      {"overlap needs sequence parallelism",
       megatron,
       {.tensor = 2},
       "CUDA_DEVICE_MAX_CONNECTIONS=1",
       "--tp-comm-overlap"},
      {"overlap stays within a node",
       megatron,
       {.tensor = 16, .sequence_parallel = true},
       "--sequence-parallel",
       "--tp-comm-overlap"},
      {"a window that hides no key needs no gather",
       JobOf("megatron", "mistral"),
       {.context = 2},
       "--cp-comm-type p2p",
       "--window-size"},
      {"a ring has no windows",
       JobOf("megatron", "mistral", {{"sliding_window", 512.0}}),
       {.context = 2},
       "--cp-comm-type all_gather",
       "p2p"},
      {"ZeRO-0 gathers no weights",
       megatron,
       {.data = 2},
       "--overlap-grad-reduce",
       "--overlap-param-gather"},
      {"ZeRO-0 replicates",
       titan,
       {.data = 2},
       "data_parallel_replicate_degree=2",
       "shard_degree=2"},
      {"its default would recompute",
       titan,
       {},
       "activation_remat=None",
       "WARNING"},
      {"the embedding is the first item of a stage",
       paddle,
       {.pipeline = 3, .stage_layers = {0, 20, 12}},
       R"(pp_seg_method: "[0, 1, 21]")",
       "empty_layers"},
      {"interleaved stages are filled up",
       paddle,
       {.pipeline = 3, .virtual_stages = 2, .stage_layers = {6, 6, 6, 6, 6, 2}},
       "num_empty_layers_add_in_tail: 4",
       "pp_seg_method"},
      {"a pipeline has its own switch for overlap",
       paddle,
       {.data = 2, .pipeline = 2, .stage_layers = {16, 16}, .zero = 1},
       "pp_sharding_comm_overlap: true",
       "stage1_overlap"},
      {"its default would shard",
       PaddleJobWith({.overlap_data_parallel = false}),
       {.data = 2},
       R"(sharding: "")",
       "WARNING"},
      {"the fused kernel knows only SiLU",
       PaddleJobWith({.fused = true}, {{"hidden_act", "gelu"}}),
       {},
       "fuses the rotary",
       "fuse_swiglu: true"},
      {"Qwen needs another package",
       JobOf("paddleformers", "qwen2"),
       {},
       "paddlefleet",
       "WARNING"},
      {"the bridge runs a whole batch",
       bridge,
       {.data = 4, .tensor = 2, .micro_batch = 4},
       "microbatches=1,",
       "Pipeline"},
      {"a mesh of one dim is still a tuple",
       bridge,
       {.data = 4},
       R"((4,), mesh_dim_names=("dp",))",
       "microbatches=1,"},
      {"the bridge splits the layers itself",
       bridge,
       {.pipeline = 2, .virtual_stages = 2, .stage_layers = {8, 8, 8, 8}},
       R"(Pipeline("pp", virtual_stages=2))",
       "chunk_segments"},
      {"context and experts have mesh dims of their own",
       JobOf("shardplan", "mixtral"),
       {.data = 4, .context = 2, .expert = 4},
       R"(("dp", "dp_ep", "cp_ep"))",
       "tp"},
      {"five mesh dims are too many to search",
       JobOf("shardplan", "mixtral"),
       {.data = 4, .tensor = 4, .context = 2, .expert = 8, .expert_tensor = 2},
       "(2, 2, 8)",
       "cp"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const std::string config = Config(c.job, c.layout);
    EXPECT_THAT(config, HasSubstr(c.has));
    EXPECT_THAT(config, Not(HasSubstr(c.lacks)));
  }
}

TEST(TrainersTest, WarnsOfAnotherModel) {
  const struct {
    const char *want, *trainer, *type;
    HfConfig keys;
  } kCases[] = {
      {"logits", "megatron", "gemma2"},
      {"queries",
       "megatron",
       "deepseek_v3",
       {{"q_lora_rank", std::monostate()}}},
      {"relu", "megatron", "llama", {{"hidden_act", "relu"}}},
      {"output", "megatron", "qwen3", {{"attention_bias", true}}},
      {"scale_attn_weights",
       "megatron",
       "gpt2",
       {{"scale_attn_weights", false}}},
      {"'dynamic'", "megatron", "llama", {{"rope_scaling.type", "dynamic"}}},
      {"'linear'", "torchtitan", "qwen3", {{"rope_scaling.type", "linear"}}},
      {"dropout", "torchtitan", "llama", {{"attention_dropout", 0.1}}},
      {"your_model_config", "torchtitan", "nemotron"},
      {"mixtral", "paddleformers", "mixtral"},
      {"deepseek_v3", "paddleformers", "deepseek_v3"},
      {"llama", "paddleformers", "llama", {{"head_dim", 64.0}}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.want);
    const std::string config = Config(JobOf(c.trainer, c.type, c.keys), {});
    const size_t warning = config.find("# WARNING");
    ASSERT_NE(warning, std::string::npos);
    EXPECT_THAT(config.substr(warning), HasSubstr(c.want));
  }
}

TEST(TrainersTest, AConfigsTextStaysInComments) {
  for (const char* trainer : {"megatron", "torchtitan"}) {
    const Job job =
        JobOf(trainer, "llama", {{"rope_scaling.type", "x\nmarker\rmarker"}});
    const std::string config = Config(job, {});
    ASSERT_THAT(config, HasSubstr("marker"));
    for (const auto line : absl::StrSplit(config, absl::ByAnyChar("\r\n"))) {
      EXPECT_THAT(std::string(line),
                  ::testing::AnyOf(StartsWith("#"), Not(HasSubstr("marker"))));
    }
  }
}

}  // namespace
}  // namespace shardplan
