#include "server/codec/cost.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "core/base/errors.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"

namespace shardplan::server {

using Step = v1::Reshard::Step;
static_assert(static_cast<int>(StepKind::kAllReduce) == Step::ALL_REDUCE &&
              static_cast<int>(StepKind::kMakePartial) == Step::Kind_MAX);

namespace {

void EncodeHardware(const Hardware& hardware, v1::Hardware& message) {
  message.set_device(hardware.device);
  message.set_devices(hardware.devices);
  if (const auto& value = hardware.devices_per_node) {
    message.set_devices_per_node(static_cast<int32_t>(*value));
  }
  if (const auto& value = hardware.memory_bytes) {
    message.set_memory_bytes(*value);
  }
  if (const auto& value = hardware.memory_bytes_per_second) {
    message.set_memory_bytes_per_second(*value);
  }
  if (const auto& value = hardware.flops_per_second) {
    message.set_flops_per_second(*value);
  }
  if (const auto& value = hardware.node_bytes_per_second) {
    message.set_node_bytes_per_second(*value);
  }
  if (const auto& value = hardware.network_bytes_per_second) {
    message.set_network_bytes_per_second(*value);
  }
}

}  // namespace

absl::Status Decode(const v1::Hardware& message, Hardware& hardware) {
  hardware = {.device = message.device(), .devices = message.devices()};
  if (message.has_devices_per_node()) {
    hardware.devices_per_node = message.devices_per_node();
  }
  if (message.has_memory_bytes()) {
    hardware.memory_bytes = message.memory_bytes();
  }
  if (message.has_memory_bytes_per_second()) {
    hardware.memory_bytes_per_second = message.memory_bytes_per_second();
  }
  if (message.has_flops_per_second()) {
    hardware.flops_per_second = message.flops_per_second();
  }
  if (message.has_node_bytes_per_second()) {
    hardware.node_bytes_per_second = message.node_bytes_per_second();
  }
  if (message.has_network_bytes_per_second()) {
    hardware.network_bytes_per_second = message.network_bytes_per_second();
  }
  return CheckKnownFields(message);
}

absl::Status Decode(const v1::Sustained& message, Sustained& sustained) {
  sustained = {.matmul_share = message.matmul_share(),
               .attention_share = message.attention_share(),
               .memory_share = message.memory_share(),
               .node_share = message.node_share(),
               .network_share = message.network_share(),
               .launch_seconds = message.launch_seconds()};
  return CheckKnownFields(message);
}

absl::StatusOr<Cluster> DecodeCluster(const v1::Cluster& message,
                                      const ProcessMesh& mesh) {
  if (const absl::Status known = CheckKnownFields(message); !known.ok()) {
    return Within("cluster", known);
  }
  ClusterSpec spec = {
      .flops_per_second = message.flops_per_second(),
      .memory_bytes_per_second = message.memory_bytes_per_second(),
      .memory_bytes = message.memory_bytes()};
  for (const v1::Cluster::Link& link : message.links()) {
    if (const absl::Status known = CheckKnownFields(link); !known.ok()) {
      return Within(Indexed("cluster.links", spec.links.size()), known);
    }
    spec.links.push_back({link.bytes_per_second(), link.latency_seconds()});
  }
  if (message.has_hardware()) {
    const absl::Status status =
        Decode(message.hardware(), spec.hardware.emplace());
    if (!status.ok()) return Within("cluster.hardware", status);
  }
  if (message.has_sustained()) {
    const absl::Status status =
        Decode(message.sustained(), spec.sustained.emplace());
    if (!status.ok()) return Within("cluster.sustained", status);
  }
  if (message.has_overheads()) {
    const v1::Overheads& given = message.overheads();
    if (const absl::Status known = CheckKnownFields(given); !known.ok()) {
      return Within("cluster.overheads", known);
    }
    spec.overheads = {.attention_share = given.attention_share(),
                      .optimizer_share = given.optimizer_share(),
                      .launch_seconds = given.launch_seconds(),
                      .update_seconds = given.update_seconds(),
                      .contention = given.contention(),
                      .bucket_share = given.bucket_share()};
  }
  return Cluster::Create(mesh, std::move(spec));
}

void Encode(const Sustained& sustained, v1::Sustained& message) {
  message.set_matmul_share(sustained.matmul_share);
  message.set_attention_share(sustained.attention_share);
  message.set_memory_share(sustained.memory_share);
  message.set_node_share(sustained.node_share);
  message.set_network_share(sustained.network_share);
  message.set_launch_seconds(sustained.launch_seconds);
}

void Encode(const ClusterSpec& spec, v1::Cluster& message) {
  for (const Link& link : spec.links) {
    v1::Cluster::Link& encoded = *message.add_links();
    encoded.set_bytes_per_second(link.bytes_per_second);
    encoded.set_latency_seconds(link.latency_seconds);
  }
  message.set_flops_per_second(spec.flops_per_second);
  message.set_memory_bytes_per_second(spec.memory_bytes_per_second);
  message.set_memory_bytes(spec.memory_bytes);
  if (spec.hardware) {
    EncodeHardware(*spec.hardware, *message.mutable_hardware());
  }
  if (spec.sustained) Encode(*spec.sustained, *message.mutable_sustained());
}

void Encode(const Cost& cost, v1::Cost& message) {
  message.set_seconds(cost.seconds());
  message.set_bytes_sent(cost.bytes_sent);
  message.set_collectives(
      static_cast<int32_t>(std::min<int64_t>(cost.collectives, INT32_MAX)));
  message.set_communication_seconds(cost.communication_seconds);
  message.set_compute_seconds(cost.compute_seconds);
}

void Encode(const Reshard& reshard, v1::Reshard& message) {
  message.set_reused(reshard.reused);
  message.set_shape_only(reshard.shape_only);
  if (reshard.reused || reshard.shape_only) return;
  message.set_once(reshard.once);
  message.set_overlapped(reshard.overlapped);
  for (const ReshardStep& step : reshard.steps) {
    Step& encoded = *message.add_steps();
    encoded.set_kind(static_cast<Step::Kind>(step.kind));
    for (const int mesh_dim : step.mesh_dims) encoded.add_mesh_dims(mesh_dim);
    Encode(step.result, *encoded.mutable_result());
    Encode(step.cost, *encoded.mutable_cost());
    if (step.gathered_dim) encoded.set_gathered_dim(*step.gathered_dim);
    if (step.scattered_dim) encoded.set_scattered_dim(*step.scattered_dim);
  }
  Encode(reshard.cost, *message.mutable_cost());
}

}  // namespace shardplan::server
