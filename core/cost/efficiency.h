// The time that real devices take for kernels and collectives.
#ifndef SHARDPLAN_CORE_COST_EFFICIENCY_H_
#define SHARDPLAN_CORE_COST_EFFICIENCY_H_

#include "core/cost/cluster.h"
#include "core/cost/devices.h"
#include "core/rules/signature.h"

namespace shardplan {

// The share of the memory's rate that a kernel without arithmetic reaches.
inline constexpr double kStreamingShare = 0.85;

// The time of a kernel of `signature` that does so much on one process. With
// raw rates it is max(flops / rate, bytes / rate). On a device it is
//   start + hypot(flops / (share * rate), bytes / (share * rate)).
double KernelSeconds(const Signature& signature, double flops, double bytes,
                     const Cluster& cluster);

// A group of `processes` devices, with `per_node` of them in each of its nodes.
ProcessGroup GroupOn(const Device& device, double processes, double per_node);

// No collective beats this in any group that has at most `per_node` devices in
// a node, and that `crosses` nodes if that is set.
Link BestLinkOn(const Device& device, bool crosses, double per_node);

// How many kernels the host launches for it.
int LaunchCount(const Signature& signature);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_EFFICIENCY_H_
