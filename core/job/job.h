// A training job and its layouts. job.proto explains each field.
#ifndef SHARDPLAN_CORE_JOB_JOB_H_
#define SHARDPLAN_CORE_JOB_JOB_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/cost/cluster.h"
#include "core/job/transformer.h"
#include "core/placement/dtype.h"

namespace shardplan {

struct Trainer {
  enum class Name : uint8_t {
    kMegatron,
    kTorchtitan,
    kPaddleFormers,
    kShardplan
  };

  Name name = Name::kMegatron;
  bool overlap_data_parallel = false;
  bool overlap_tensor_parallel = false;
  DType gradient_dtype = DType::kFloat32;
  bool fused = false;
};

// Numbered as on the wire.
enum class LayerRecompute : uint8_t { kNone = 1, kSelective, kFull };

struct Layout {
  int data = 1;
  int tensor = 1;
  int context = 1;
  int pipeline = 1;
  int virtual_stages = 1;
  std::vector<int> stage_layers;  // Without a pipeline, it has one count.
  int expert = 1;
  int expert_tensor = 1;
  int micro_batch = 1;
  int zero = 0;
  bool sequence_parallel = false;
  LayerRecompute recompute = LayerRecompute::kNone;

  auto operator<=>(const Layout&) const = default;
};

// What a request fixes of a Layout.
struct PartialLayout {
  std::optional<int> data, tensor, context, pipeline, virtual_stages;
  std::vector<int> stage_layers;
  std::optional<int> expert, expert_tensor, micro_batch, zero;
  std::optional<bool> sequence_parallel;
  std::optional<LayerRecompute> recompute;
};

// Checked, and with every default filled in.
struct Job {
  Transformer model;
  Hardware hardware;
  Device device;  // As `hardware` has it.
  Sustained sustained;
  int64_t sequence_length = 0;
  int64_t global_batch = 0;
  Trainer trainer;

  int64_t Microbatches(const Layout& layout) const {
    return global_batch / layout.data / layout.micro_batch;
  }
};

// Whether the layer's window hides any key at the job's sequence length.
inline bool Slides(const Job& job, const Transformer::Layer& layer) {
  return layer.window > 0 && layer.window < job.sequence_length;
}

inline bool AnyLayerSlides(const Job& job) {
  return std::ranges::any_of(
      job.model.layers,
      [&](const Transformer::Layer& layer) { return Slides(job, layer); });
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_JOB_H_
