#include "core/job/accuracy.h"

#include "core/cost/devices.h"

namespace shardplan {
namespace {

constexpr double kMemoryShare = 0.9;
constexpr double kNetworkShare = 0.8;
constexpr double kLaunchSeconds = 45e-6;
constexpr int64_t kReservePercent = 15;

}  // namespace

Sustained SustainedBy(const Trainer& trainer, const Device& device) {
  const Sustained& fit = device.architecture->sustained;
  // Transformer Engine picks the kernels that each device's maker tuned.
  const bool tuned = trainer.name == Trainer::Name::kMegatron;
  return {.matmul_share = fit.matmul_share,
          .attention_share = tuned ? fit.matmul_share : fit.attention_share,
          .memory_share = kMemoryShare,
          .node_share = 1,
          .network_share = kNetworkShare,
          .launch_seconds = kLaunchSeconds};
}

int64_t MemoryBudget(const Device& device) {
  return device.memory_bytes - device.memory_bytes / 100 * kReservePercent;
}

}  // namespace shardplan
