// Clusters, costs and reshards, between the wire and the core.
#ifndef SHARDPLAN_SERVER_CODEC_COST_H_
#define SHARDPLAN_SERVER_CODEC_COST_H_

#include "absl/status/statusor.h"
#include "core/cost/cluster.h"
#include "core/reshard/reshard.h"
#include "shardplan/v1/cost.pb.h"
#include "shardplan/v1/reshard.pb.h"

namespace shardplan::server {

// Errors are about the message's own fields.
absl::Status Decode(const v1::Hardware& message, Hardware& hardware);
absl::Status Decode(const v1::Sustained& message, Sustained& sustained);

// Errors are about "cluster".
absl::StatusOr<Cluster> DecodeCluster(const v1::Cluster& message,
                                      const ProcessMesh& mesh);

void Encode(const Sustained& sustained, v1::Sustained& message);
void Encode(const ClusterSpec& spec, v1::Cluster& message);
void Encode(const Cost& cost, v1::Cost& message);
void Encode(const Reshard& reshard, v1::Reshard& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_COST_H_
