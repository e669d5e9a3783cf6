#include "core/job/accuracy.h"

#include "core/cost/devices.h"

namespace shardplan {
namespace {

// Unfused code spells norms and rotations out as several kernels.
constexpr double kFusedMemoryShare = 1;
constexpr double kUnfusedMemoryShare = 0.8;
constexpr double kNodeShare = 1;
constexpr double kNetworkShare = 1;
constexpr double kLaunchSeconds = 80e-6;
constexpr int64_t kReservePercent = 15;

}  // namespace

Sustained SustainedBy(const Trainer& trainer, const Device& device) {
  const Sustained& fit = device.architecture->sustained;
  // Only Transformer Engine picks the kernels that each device's maker tuned.
  const bool tuned = trainer.name == Trainer::Name::kMegatron && trainer.fused;
  return {
      .matmul_share = fit.matmul_share,
      .attention_share = tuned ? fit.matmul_share : fit.attention_share,
      .memory_share = trainer.fused ? kFusedMemoryShare : kUnfusedMemoryShare,
      .node_share = kNodeShare,
      .network_share = kNetworkShare,
      .launch_seconds = kLaunchSeconds};
}

int64_t MemoryBudget(const Device& device) {
  return device.memory_bytes - device.memory_bytes / 100 * kReservePercent;
}

}  // namespace shardplan
