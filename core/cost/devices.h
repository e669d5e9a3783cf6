// The device presets: their data sheets, and what share of those is reached.
#ifndef SHARDPLAN_CORE_COST_DEVICES_H_
#define SHARDPLAN_CORE_COST_DEVICES_H_

#include <cstdint>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardplan {

// How near one kind of kernel comes to the data sheet.
struct KernelFit {
  double start_seconds;  // To launch it, and to fill and drain the device.
  double flops_share;
  double memory_share;
};

// How near the collectives within a node come to it.
struct CollectiveFit {
  double start_seconds;
  double hop_seconds;  // From one device to the next.
  double link_share;
  double node_all_reduce_share;  // Among 8 or more, where switches may add up.
};

// How a whole run falls short of those. cost.proto explains each field.
struct Sustained {
  double matmul_share = 0;
  double attention_share = 0;
  double memory_share = 0;
  double node_share = 0;
  double network_share = 0;
  double launch_seconds = 0;
};

// What published training runs keep of the kernels' rates above.
struct RunFit {
  double arithmetic_share;  // A device that is kept busy lowers its clock.
  double pytorch_attention_share;  // Its kernel is not tuned for each device.
};

// What the devices of one generation have in common.
struct Architecture {
  // Multiples of the 16-bit rate. Matmuls of float32 run at half of it.
  double flops_8_bit;
  double flops_64_bit;
  // Without a switch, a device has a link of its own to each of so many peers.
  int peer_links;
  KernelFit matmul;
  KernelFit attention;
  CollectiveFit collectives;
  RunFit runs;
};

// Rates are the data sheet's, for one device and one direction.
struct Device {
  absl::string_view name;
  int64_t devices_per_node;
  int64_t memory_bytes;
  double memory_bytes_per_second;
  double flops_per_second;  // Of dense 16-bit matmuls.
  double node_bytes_per_second;
  double network_bytes_per_second;
  const Architecture* architecture;
};

absl::Span<const Device> DevicePresets();

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_COST_DEVICES_H_
