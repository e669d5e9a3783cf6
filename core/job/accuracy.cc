#include "core/job/accuracy.h"

#include <algorithm>

namespace shardplan {
namespace {

// What trainers that run PyTorch's own kernels reach of Megatron-LM's rates.
constexpr double kPyTorchShare = 0.84;
// Above 1, since trainers hide some collectives behind the weights' gradients.
constexpr double kNodeShare = 1.1;
constexpr double kNetworkShare = 0.68;
constexpr double kLaunchSeconds = 48e-6;

}  // namespace

Sustained SustainedBy(const Trainer& trainer, const Device& device) {
  const RunFit& fit = device.architecture->runs;
  const bool tuned = trainer.name == Trainer::Name::kMegatron;
  const double share = tuned ? 1 : kPyTorchShare;
  return {.matmul_share = share * fit.arithmetic_share,
          .attention_share =
              tuned ? fit.arithmetic_share : fit.pytorch_attention_share,
          .memory_share = share,
          .node_share = kNodeShare,
          .network_share = kNetworkShare,
          .launch_seconds = kLaunchSeconds};
}

int64_t MemoryBudget(const Device& device) {
  // The driver and the communication library take the same of any large device.
  const int64_t libraries =
      std::min(int64_t{4} << 30, device.memory_bytes / 20);
  const int64_t fragments = device.memory_bytes / 100 * 12;
  return device.memory_bytes - libraries - fragments;
}

}  // namespace shardplan
