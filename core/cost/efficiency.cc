#include "core/cost/efficiency.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace shardplan {
namespace {

// The share of a network card's rate that is reached.
constexpr double kNetworkShare = 0.8;
// From one node to another.
constexpr double kNetworkHopSeconds = 20e-6;
// How long a collective runs at half speed, within a node and across nodes.
constexpr double kNodeRampSeconds = 30e-6;
constexpr double kNetworkRampSeconds = 150e-6;
// Handling its own chunk takes a process this share of the time to send one.
constexpr double kOwnChunkShare = 0.25;
constexpr double kLeastRanksForNodeAllReduce = 8;
// Beside its four products, attention's gradient computes the scores again.
constexpr double kAttentionGradientWork = 5.0 / 4;

// The dtype of the arithmetic: that of the first two operands, since masks,
// indices and statistics come later.
DType ArithmeticDType(const Signature& signature) {
  std::optional<DType> first;
  for (const Operand& input : signature.inputs) {
    if (!input.present) continue;
    if (first) return Promote(*first, input.dtype);
    first = input.dtype;
  }
  return first.value_or(DType::kFloat32);
}

// As a multiple of the 16-bit rate.
double RelativeFlops(const Architecture& architecture, DType dtype) {
  constexpr double kRealProducts = 4;  // In a complex one.
  if (dtype == DType::kComplex64 || dtype == DType::kComplex128) {
    const DType part =
        dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
    return RelativeFlops(architecture, part) / kRealProducts;
  }
  switch (ByteSize(dtype)) {
    case 1:
      return architecture.flops_8_bit;
    case 2:
      return 1;
    case 4:
      return 0.5;
    default:
      return architecture.flops_64_bit;
  }
}

// A kernel that takes an operand from registers runs in its maker's launch.
bool IsLaunched(const Signature& signature) {
  return std::none_of(signature.inputs.begin(), signature.inputs.end(),
                      [](const Operand& input) { return input.passes == 0; });
}

}  // namespace

int LaunchCount(const Signature& signature) {
  if (signature.is_view || !IsLaunched(signature)) return 0;
  // A matmul has a gradient for each of its operands.
  return signature.is_gradient &&
                 signature.arithmetic == Arithmetic::kContraction
             ? 2
             : 1;
}

double KernelSeconds(const Signature& signature, double flops, double bytes,
                     const Cluster& cluster) {
  const Device* const device = cluster.device();
  if (device == nullptr) {
    const Overheads& overheads = cluster.overheads();
    if (signature.arithmetic == Arithmetic::kAttention) {
      flops /= overheads.attention_share;
    }
    return LaunchCount(signature) * overheads.launch_seconds +
           std::max(flops / cluster.flops_per_second(),
                    bytes / cluster.memory_bytes_per_second());
  }
  const Architecture& architecture = *device->architecture;
  const KernelFit& fit = signature.arithmetic == Arithmetic::kAttention
                             ? architecture.attention
                             : architecture.matmul;
  const Sustained& sustained = cluster.sustained();
  const double start = IsLaunched(signature) ? fit.start_seconds : 0;
  if (signature.arithmetic == Arithmetic::kNone) {
    return start + bytes / cluster.memory_bytes_per_second();
  }
  if (signature.arithmetic == Arithmetic::kAttention && signature.is_gradient) {
    flops *= kAttentionGradientWork;
  }
  const double share = signature.arithmetic == Arithmetic::kAttention
                           ? sustained.attention_share
                           : sustained.matmul_share;
  const double computing =
      flops / (share * fit.flops_share * device->flops_per_second *
               RelativeFlops(architecture, ArithmeticDType(signature)));
  const double moving =
      bytes / (fit.memory_share * device->memory_bytes_per_second);
  return start + std::hypot(computing, moving);
}

ProcessGroup GroupOn(const Device& device, double processes, double per_node) {
  if (processes == 1) return {};
  const CollectiveFit& fit = device.architecture->collectives;
  const double peers = device.architecture->peer_links;
  const double to_one = device.node_bytes_per_second / peers;
  const double to_all = to_one * std::clamp(per_node - 1, 1.0, peers) *
                        (processes - 1) / (processes - 1 + kOwnChunkShare);
  const double reducing_share = per_node >= kLeastRanksForNodeAllReduce
                                    ? fit.node_all_reduce_share
                                    : fit.link_share;
  // Data goes from device to device in a node, and along a tree between nodes.
  const double way_seconds =
      fit.hop_seconds * (per_node - 1) +
      kNetworkHopSeconds * std::log2(processes / per_node);
  const bool crosses = per_node < processes;
  const double direct_seconds =
      fit.start_seconds + (crosses ? kNetworkHopSeconds : fit.hop_seconds);

  Link all_reduce = {to_all * reducing_share,
                     fit.start_seconds + 2 * way_seconds};
  Link ring = {to_all * fit.link_share, fit.start_seconds + way_seconds};
  Link all_to_all = {to_all * fit.link_share, direct_seconds};
  Link permute = {to_one * fit.link_share, direct_seconds};
  if (crosses) {
    const double card = kNetworkShare * device.network_bytes_per_second;
    const double leaving_share = (processes - per_node) / (processes - 1);
    const auto cap = [](Link& link, double bytes_per_second) {
      link.bytes_per_second = std::min(link.bytes_per_second, bytes_per_second);
    };
    // A node sums first, and each of its ranks sends a part of that sum on.
    cap(all_reduce, per_node * card / leaving_share);
    // There are as many rings as ranks in a node, each through another card.
    cap(ring, per_node * card);
    cap(all_to_all, card / leaving_share);
    cap(permute, card);
  }
  return {.processes = processes,
          .links = {all_reduce, ring, ring, all_to_all, permute},
          .ramp_seconds = crosses ? kNetworkRampSeconds : kNodeRampSeconds};
}

Link BestLinkOn(const Device& device, bool crosses, double per_node) {
  const CollectiveFit& fit = device.architecture->collectives;
  const double in_node = device.node_bytes_per_second *
                         std::max(fit.link_share, fit.node_all_reduce_share);
  if (!crosses) return {in_node, fit.start_seconds + fit.hop_seconds};
  // At least half of what a process sends leaves its node.
  const double cards =
      2 * per_node * kNetworkShare * device.network_bytes_per_second;
  return {std::min(in_node, cards), fit.start_seconds + kNetworkHopSeconds};
}

}  // namespace shardplan
