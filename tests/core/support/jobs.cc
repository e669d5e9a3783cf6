#include "tests/core/support/jobs.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job/job_text.h"
#include "core/job/layout_rules.h"

namespace shardplan {
namespace {

// Every list of `chunks` counts from 0 that add up to `layers`.
std::vector<std::vector<int>> Compositions(int layers, int chunks) {
  if (chunks == 1) return {{layers}};
  std::vector<std::vector<int>> all;
  for (int last = 0; last <= layers; ++last) {
    for (std::vector<int>& counts : Compositions(layers - last, chunks - 1)) {
      counts.push_back(last);
      all.push_back(std::move(counts));
    }
  }
  return all;
}

}  // namespace

JobQuery SmallJob(const std::string& model_type, const std::string& trainer) {
  HfConfig model = {{"num_hidden_layers", 3.0},    {"hidden_size", 4096.0},
                    {"num_attention_heads", 4.0},  {"num_key_value_heads", 2.0},
                    {"intermediate_size", 8192.0}, {"vocab_size", 32001.0}};
  if (model_type == "gpt2") {
    model = {{"n_layer", 3.0},
             {"n_embd", 4096.0},
             {"n_head", 4.0},
             {"n_positions", 4096.0},
             {"attn_implementation", std::string("eager")}};
  } else if (model_type == "gemma2") {
    model["head_dim"] = 1024.0;
    model["sliding_window"] = 512.0;
  } else if (model_type == "deepseek_v3") {
    model["num_key_value_heads"] = 4.0;
    model.insert({{"first_k_dense_replace", 1.0},
                  {"n_routed_experts", 4.0},
                  {"num_experts_per_tok", 2.0},
                  {"n_group", 1.0},
                  {"topk_group", 1.0},
                  {"moe_intermediate_size", 4096.0}});
  }
  model["model_type"] = model_type;
  return {.model = std::move(model),
          .hardware = {.device = "h100", .devices = 4, .devices_per_node = 2},
          .sequence_length = 4096,
          .global_batch = 4,
          .trainer = {.name = trainer}};
}

std::vector<Layout> EveryLayout(const Job& job, const PartialLayout& fixed) {
  const auto layers = static_cast<int>(job.model.layers.size());
  const auto devices = static_cast<int>(job.hardware.devices);
  std::vector<PartialLayout> open = {fixed};
  // Tries each value from `least` to `most` for a field that is not fixed.
  const auto vary = [&]<typename T>(std::optional<T> PartialLayout::*field,
                                    int least, int most) {
    if (fixed.*field) return;
    for (PartialLayout& layout : std::exchange(open, {})) {
      for (int value = least; value <= most; ++value) {
        layout.*field = static_cast<T>(value);
        if (CheckLayout(job, layout).ok()) open.push_back(layout);
      }
    }
  };
  for (const auto degree :
       {&PartialLayout::data, &PartialLayout::tensor, &PartialLayout::context,
        &PartialLayout::pipeline, &PartialLayout::expert,
        &PartialLayout::expert_tensor}) {
    vary(degree, 1, devices);
  }
  vary(&PartialLayout::virtual_stages, 1, layers + 2);
  vary(&PartialLayout::micro_batch, 1, static_cast<int>(job.global_batch));
  vary(&PartialLayout::zero, 0, 3);
  vary(&PartialLayout::sequence_parallel, 0, 1);
  vary(&PartialLayout::recompute, 1, 3);
  std::vector<Layout> layouts;
  for (PartialLayout& layout : open) {
    if (layout.tensor == 1 && layout.sequence_parallel == true) continue;
    for (std::vector<int>& counts : Compositions(
             layers, layout.pipeline.value() * layout.virtual_stages.value())) {
      layout.stage_layers = std::move(counts);
      const absl::StatusOr<Layout> whole = PlainestLayout(job, layout);
      if (whole.ok() && Agrees(*whole, fixed)) layouts.push_back(*whole);
    }
  }
  return layouts;
}

bool Agrees(const Layout& layout, const PartialLayout& fixed) {
  const auto keeps = [](auto value, auto wanted) {
    return wanted.value_or(value) == value;
  };
  return keeps(layout.data, fixed.data) && keeps(layout.tensor, fixed.tensor) &&
         keeps(layout.context, fixed.context) &&
         keeps(layout.pipeline, fixed.pipeline) &&
         keeps(layout.virtual_stages, fixed.virtual_stages) &&
         keeps(layout.expert, fixed.expert) &&
         keeps(layout.expert_tensor, fixed.expert_tensor) &&
         keeps(layout.micro_batch, fixed.micro_batch) &&
         keeps(layout.zero, fixed.zero) &&
         keeps(layout.sequence_parallel, fixed.sequence_parallel) &&
         keeps(layout.recompute, fixed.recompute) &&
         (fixed.stage_layers.empty() ||
          fixed.stage_layers == layout.stage_layers);
}

std::string FullText(const Layout& layout) {
  return absl::StrCat(LayoutText(layout), ", stage_layers ",
                      absl::StrJoin(layout.stage_layers, " "));
}

}  // namespace shardplan
