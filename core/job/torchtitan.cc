#include "core/job/torchtitan.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "core/job/config_text.h"
#include "core/job/torchtitan_model.h"
#include "core/job/trainers.h"

namespace shardplan {
namespace {

constexpr char kName[] = "torchtitan";

constexpr int64_t kAttentionBlock =
    128;  // The queries in one of FlexAttention.

constexpr char kImports[] = R"(import dataclasses

from torchtitan.components.data import ConcatThenSplitPackingConfig, GrainDataLoader
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.components.loss import $0CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
)";

// What a layout needs beside its degrees.
struct Extras {
  std::vector<std::string> imports;
  std::string statements;  // That change `model`.
};

std::string Parallelism(const Layout& layout, Extras& extras) {
  std::string text = "    parallelism = ParallelismConfig(\n";
  const auto add = [&](absl::string_view name, const auto&... value) {
    absl::StrAppend(&text, "        ", name, "=", value..., ",\n");
  };
  add("data_parallel_replicate_degree", layout.zero == 0 ? layout.data : 1);
  add("data_parallel_shard_degree", layout.zero == 0 ? 1 : layout.data);
  add("fsdp_reshard_after_forward",
      layout.zero == 3 ? R"("always")" : R"("never")");
  add("tensor_parallel_degree", layout.tensor);
  add("enable_sequence_parallel", layout.sequence_parallel ? "True" : "False");
  add("context_parallel_degree", layout.context);
  if (layout.context > 1) {
    extras.imports.emplace_back(
        "from torchtitan.distributed.context_parallel import "
        "HeadTailCPLoadBalancer\n");
    add("context_parallel_load_balancer", "HeadTailCPLoadBalancer.Config()");
  }
  add("expert_parallel_degree", layout.expert);
  add("pipeline_parallel_degree", layout.pipeline);
  return text;
}

std::string Stages(const Layout& layout) {
  std::vector<std::string> counts;
  counts.reserve(layout.stage_layers.size());
  for (const int count : layout.stage_layers) {
    counts.push_back(absl::StrCat(count, ","));
  }
  return absl::StrCat("    stage_layers = [\n", Wrap("        ", counts),
                      R"(    ]
    layers = (f"layers.{i}" for i in range(sum(stage_layers)))
    stages = [[next(layers) for _ in range(count)] for count in stage_layers]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
)");
}

std::string Schedule(const Job& job, const Layout& layout) {
  return absl::Substitute(
      R"(        pipeline_parallel_schedule="$0",
        pipeline_parallel_module_fqns_per_model_part=stages,
        num_pp_microbatches=$1,
)",
      layout.virtual_stages > 1 ? "Interleaved1F1B" : "1F1B",
      job.Microbatches(layout));
}

void AddTransforms(const Job& job, const Layout& layout, Extras& extras) {
  const auto transform = [&](absl::string_view name,
                             absl::string_view arguments) {
    extras.imports.push_back(
        absl::StrCat("from torchtitan.config.transform import ", name, "\n"));
    absl::StrAppend(&extras.statements, "    model = ", name, "(\n        ",
                    arguments, "\n    ).transform(model)\n");
  };
  if (layout.context > 1) {
    const bool latent = job.model.latent.has_value();
    const char* plain = latent ? "MLAAttention" : "FlexInnerAttention";
    const char* gathering = latent ? "AllGatherKVMLAFlexAttention"
                                   : "AllGatherKVFlexInnerAttention";
    extras.imports.push_back(absl::StrCat(
        "from torchtitan.models.common.attention import ", plain,
        "\nfrom torchtitan.models.common.attention.",
        latent ? "cp_mla" : "cp_attention", " import ", gathering, "\n"));
    transform(
        "ContextParallelTransform",
        absl::StrCat("inner_attention_map={", plain, ": ", gathering, "}"));
  }
  if (OverlapsTensorParallelism(job, layout)) {
    transform(
        "AsyncTensorParallelTransform",
        "enable_sequence_parallel=True, disable_inplace_wgrad_accum=True");
  }
  if (!job.trainer.fused) {
    extras.statements += "    model.local_compile_regions = []\n";
  }
}

// The value of activation_remat.
std::string Recomputation(const Layout& layout, Extras& extras) {
  if (layout.recompute == LayerRecompute::kNone) return "None";
  const bool full = layout.recompute == LayerRecompute::kFull;
  const std::string name =
      full ? "FullActivationRematConfig" : "ActivationRematConfig";
  extras.imports.push_back(absl::StrCat(
      "from torchtitan.distributed.activation_remat import ", name, "\n"));
  return name + (full ? "()" : R"((
            # Every other matmul was priced as replayed. w13 is two in one, so this
            # replays one more than that, and keeps less.
            save_regions=["*"], recompute_regions=["attention.wo.linear", "*w13.*"]
        ))");
}

// In chunks, it never holds all the logits.
std::string Loss(const Job& job, const Layout& layout) {
  constexpr char kWhole[] =
      "CrossEntropyLoss.Config(global_vocab_size=model.vocab_size)";
  if (!job.trainer.fused) return kWhole;
  const int64_t tokens =
      layout.micro_batch * job.sequence_length / layout.context;
  return absl::StrCat("ChunkedLossWrapper.Config(\n            num_chunks=",
                      std::gcd(tokens, 8), ", loss_fn=", kWhole, "\n        )");
}

std::string TrainerConfig(const Job& job, const Layout& layout,
                          absl::string_view recomputation) {
  const int64_t tokens = layout.micro_batch * job.sequence_length;
  return absl::Substitute(
      R"(    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        training=TrainingConfig(
            max_context_length=$0,
            num_tokens_per_microbatch_per_dp_rank=$1,
            num_tokens_per_train_step=$2,
            mixed_precision_reduce="$3",
            disable_cuda_graphs=True,
        ),
        activation_remat=$4,
        loss=$5,
        # Set these three for your own run.
        hf_assets_path="./assets/hf/tokenizer",
        dataloader=GrainDataLoader.Config(
            dataset=ConcatThenSplitPackingConfig(dataset=DATASETS["c4"])
        ),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-4)])
        ),
    )
)",
      job.sequence_length, tokens, job.global_batch * job.sequence_length,
      DTypeName(job.trainer.gradient_dtype), recomputation, Loss(job, layout));
}

std::string Instructions(const Job& job) {
  return Comment(absl::StrCat(
      "A recipe for torchtitan 0.4.0. Save it as job.py, and run `-m "
      "torchtitan.train --module job --config job` under torchrun on ",
      job.hardware.devices, " devices.",
      job.trainer.overlap_data_parallel
          ? ""
          : " FSDP overlaps its traffic, which was not priced.",
      job.model.eager_attention
          ? " Its attention is always fused, which was not priced."
          : ""));
}

std::optional<std::string> WhyNotTheseExperts(const Layout& layout) {
  if (layout.expert_tensor > 1) {
    return "torchtitan does not divide an expert's hidden units.";
  }
  if (layout.expert < layout.tensor) {
    return "torchtitan needs an expert degree of at least the tensor degree.";
  }
  if (layout.zero == 0 && layout.expert > layout.tensor) {
    return "torchtitan divides experts among data devices only at ZeRO levels "
           "2 and 3.";
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> WhyTorchtitanCannotRun(const Job& job,
                                                  const Layout& layout) {
  const Transformer& model = job.model;
  if (layout.zero == 1) return "torchtitan has no ZeRO-1.";
  if (layout.zero == 0 && layout.context > 1) {
    return "torchtitan has context parallelism only at ZeRO levels 2 and 3.";
  }
  if (layout.context > 1 && layout.micro_batch * job.sequence_length %
                                    (kAttentionBlock * layout.context) !=
                                0) {
    return absl::StrCat(
        "torchtitan needs each context device to take a multiple of ",
        kAttentionBlock, " tokens.");
  }
  if (layout.pipeline > 1 && model.tied_head) {
    return "torchtitan has no pipelines for a model with a tied head.";
  }
  if (layout.pipeline > 1 && layout.zero == 3) {
    return "torchtitan's pipelines keep the weights gathered after a backward "
           "pass, so they hold what ZeRO level 2 does.";
  }
  if (job.Microbatches(layout) < layout.pipeline) {
    return "torchtitan needs at least as many microbatches as the pipeline "
           "has ranks.";
  }
  if (model.has_experts()) {
    if (auto why = WhyNotTheseExperts(layout)) return why;
  }
  return WhyUnevenWeights(kName, layout.tensor, model);
}

std::string TorchtitanConfig(const Job& job, const Layout& layout) {
  // Only FlexAttention gathers keys and values.
  std::optional<TorchtitanModel> model =
      DescribeToTorchtitan(job, layout.context > 1 ? "flex" : "varlen");
  const std::string warning =
      model
          ? DifferenceComment(job.model, std::move(model->lacking))
          : Comment(absl::StrCat(
                "WARNING: torchtitan has no model with the layers of this ",
                job.model.type, ". This is the layout for one that you add."));
  if (!model) {
    model = {.statements = "    model = your_model_config(parallelism)\n"};
  }
  Extras extras = {.imports = {model->imports}};
  std::string parallelism = Parallelism(layout, extras);
  if (layout.pipeline > 1) {
    parallelism = Stages(layout) + parallelism + Schedule(job, layout);
  }
  AddTransforms(job, layout, extras);
  const std::string recomputation = Recomputation(layout, extras);
  std::ranges::sort(extras.imports);
  return absl::StrCat(
      Instructions(job), warning,
      absl::Substitute(kImports,
                       job.trainer.fused ? "ChunkedLossWrapper, " : ""),
      absl::StrJoin(extras.imports, ""),
      "from torchtitan.trainer import Trainer\n\n\n"
      "def job() -> Trainer.Config:\n",
      parallelism, "    )\n", model->statements, extras.statements,
      TrainerConfig(job, layout, recomputation));
}

}  // namespace shardplan
