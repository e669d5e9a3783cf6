#include "core/job/trainers.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/base/errors.h"
#include "core/job/bridge.h"
#include "core/job/config_text.h"
#include "core/job/megatron.h"
#include "core/job/paddleformers.h"
#include "core/job/torchtitan.h"

namespace shardplan {
namespace {

struct KnownTrainer {
  absl::string_view name;
  Trainer defaults;
  std::optional<std::string> (*why_not_runnable)(const Job&, const Layout&);
  std::string (*config)(const Job&, const Layout&);
};

// In the order of Trainer::Name.
constexpr KnownTrainer kTrainers[] = {
    {"megatron",
     {.name = Trainer::Name::kMegatron,
      .overlap_data_parallel = true,
      .overlap_tensor_parallel = true,
      .fused = true},
     WhyMegatronCannotRun,
     MegatronConfig},
    {"torchtitan",
     {.name = Trainer::Name::kTorchtitan,
      .overlap_data_parallel = true,
      .fused = true},
     WhyTorchtitanCannotRun,
     TorchtitanConfig},
    {"paddleformers",
     {.name = Trainer::Name::kPaddleFormers, .overlap_data_parallel = true},
     WhyPaddleFormersCannotRun,
     PaddleFormersConfig},
    {"shardplan",
     {.name = Trainer::Name::kShardplan,
      .overlap_data_parallel = true,
      .fused = true},
     nullptr,  // It runs every layout.
     BridgeConfig},
};

const KnownTrainer& Known(Trainer::Name name) {
  return kTrainers[static_cast<int>(name)];
}

}  // namespace

absl::StatusOr<Trainer> SettleTrainer(const TrainerSpec& spec) {
  const KnownTrainer* known =
      spec.name.empty()
          ? &Known(Trainer::Name::kMegatron)
          : std::ranges::find(kTrainers, spec.name, &KnownTrainer::name);
  if (known == std::end(kTrainers)) {
    return Invalid("trainer.name: got ", Quote(spec.name),
                   ", but the trainers are megatron, torchtitan, paddleformers "
                   "and shardplan");
  }
  Trainer trainer = known->defaults;
  trainer.overlap_data_parallel =
      spec.overlap_data_parallel.value_or(trainer.overlap_data_parallel);
  trainer.overlap_tensor_parallel =
      spec.overlap_tensor_parallel.value_or(trainer.overlap_tensor_parallel);
  trainer.fused = spec.fused.value_or(trainer.fused);
  if (spec.gradient_dtype == "bfloat16") {
    trainer.gradient_dtype = DType::kBFloat16;
  } else if (!spec.gradient_dtype.empty() && spec.gradient_dtype != "float32") {
    return Invalid("trainer.gradient_dtype: got ", Quote(spec.gradient_dtype),
                   ", but gradients are float32 or bfloat16");
  }
  return trainer;
}

absl::string_view TrainerName(Trainer::Name name) { return Known(name).name; }

bool OverlapsTensorParallelism(const Job& job, const Layout& layout) {
  // Its buffers are mapped into the memory of a node's other devices.
  return job.trainer.overlap_tensor_parallel && layout.sequence_parallel &&
         layout.tensor > 1 && layout.tensor <= job.device.devices_per_node;
}

bool GathersForEachMatmul(const Job& job) {
  return job.trainer.name == Trainer::Name::kPaddleFormers &&
         !BuiltByPaddleFleet(job.model);
}

std::vector<int> ForcedStageLayers(const Job& job, const Layout& layout) {
  if (job.trainer.name != Trainer::Name::kPaddleFormers) return {};
  return PaddleFormersStageLayers(job, layout);
}

std::optional<std::string> WhyNotRunnable(const Job& job,
                                          const Layout& layout) {
  const auto why_not = Known(job.trainer.name).why_not_runnable;
  return why_not != nullptr ? why_not(job, layout) : std::nullopt;
}

std::string ConfigFor(const Job& job, const Layout& layout) {
  if (const auto why = WhyNotRunnable(job, layout)) {
    return Comment(absl::StrCat("This layout cannot be run. ", *why));
  }
  return Known(job.trainer.name).config(job, layout);
}

}  // namespace shardplan
