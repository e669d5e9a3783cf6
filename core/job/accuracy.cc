#include "core/job/accuracy.h"

#include <algorithm>

namespace shardplan {
namespace {

// What trainers that run PyTorch's own kernels reach of Megatron-LM's rates.
constexpr double kPyTorchShare = 0.835;
constexpr double kNetworkShare = 0.7;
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
          .node_share = 1,
          .network_share = kNetworkShare,
          .launch_seconds = kLaunchSeconds};
}

int64_t MemoryBudget(const Job& job) {
  const int64_t bytes = job.device.memory_bytes;
  // The driver and the communication library take the same of any large device.
  const int64_t libraries = std::min(int64_t{4} << 30, bytes / 20);
  // Unfused code leaves more temporaries, of more sizes, in the allocator's
  // cache.
  const int64_t fragments = bytes / 100 * (job.trainer.fused ? 12 : 20);
  return bytes - libraries - fragments;
}

}  // namespace shardplan
