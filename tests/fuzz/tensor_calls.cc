// LocateShards and PlanReshard.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "shardplan/v1/shards.pb.h"
#include "tests/fuzz/promises.h"
#include "tests/fuzz/rpc.h"

namespace shardplan::fuzz {
namespace {

void CheckGroups(const v1::LocateShardsResponse& reply,
                 const ProcessMesh& mesh) {
  REQUIRE(reply.groups_size() == mesh.rank());
  for (int dim = 0; dim < mesh.rank(); ++dim) {
    std::vector<int64_t> members;
    for (const auto& group : reply.groups(dim).groups()) {
      REQUIRE(group.process_ids_size() == mesh.size(dim));
      members.insert(members.end(), group.process_ids().begin(),
                     group.process_ids().end());
    }
    std::ranges::sort(members);
    REQUIRE(std::ranges::adjacent_find(members) == members.end());
    for (const auto& shard : reply.shards()) {
      REQUIRE(std::ranges::binary_search(members, shard.process_id()));
    }
  }
}

// Shards lie within the tensor, and all of them cover it once for each copy.
void CheckShards(const v1::LocateShardsRequest& request,
                 const v1::LocateShardsResponse& reply) {
  const ProcessMesh mesh = server::DecodeMesh(request.process_mesh()).value();
  const TensorSpec tensor = ValidTensor(request.tensor(), mesh);
  const bool all = request.process_ids().empty();
  REQUIRE(reply.shards_size() ==
          (all ? mesh.process_count() : request.process_ids_size()));
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const int64_t size = tensor.shape[dim];
    double covered = 0;
    for (const auto& shard : reply.shards()) {
      REQUIRE(shard.offset(dim) >= 0);
      REQUIRE(size == kUnknownSize
                  ? shard.shape(dim) == size
                  : shard.shape(dim) >= 0 &&
                        shard.offset(dim) + shard.shape(dim) <= size);
      covered += static_cast<double>(shard.shape(dim));
    }
    const int64_t copies =
        mesh.process_count() / mesh.Pieces(tensor.dist_attr.cuts[dim]);
    REQUIRE(!all || size == kUnknownSize ||
            AboutEqual(covered, static_cast<double>(size) * copies));
  }
  CheckGroups(reply, mesh);
}

// The reshard arrives, and a detour by the whole tensor is no quicker.
void CheckCheapest(const v1::PlanReshardRequest& request,
                   const v1::PlanReshardResponse& reply) {
  const ProcessMesh mesh = server::DecodeMesh(request.process_mesh()).value();
  CheckReshard(reply.reshard(), request.tensor(),
               ValidTensor(request.tensor(), request.target(), mesh), mesh);
  v1::PlanReshardRequest there = request;
  v1::PlanReshardRequest onward = request;
  there.clear_target();
  onward.mutable_tensor()->clear_dist_attr();
  double detour_seconds = 0;
  for (const auto* leg : {&there, &onward}) {
    v1::PlanReshardResponse part;
    if (!Call(server::HandlePlanReshard, Bytes(*leg), part).ok()) return;
    detour_seconds += part.reshard().cost().seconds();
  }
  REQUIRE(AtMost(reply.reshard().cost().seconds(), detour_seconds));
}

constexpr Rpc kRpcs[] = {kRpc<v1::LocateShardsRequest, v1::LocateShardsResponse,
                              server::HandleLocateShards, CheckShards>,
                         kRpc<v1::PlanReshardRequest, v1::PlanReshardResponse,
                              server::HandlePlanReshard, CheckCheapest>};

Texts Seeds() {
  Texts seeds;
  for (const char* mesh :
       {"shape: [2, 3] dim_names: ['dp', 'tp'] process_ids: [9, 4, 7, 0, 1, 5]",
        "shape: [4, 1, 2]", "shape: [2, 2, 2, 2]"}) {
    for (const char* tensor :
         {"shape: [10, 6] dist_attr { dims_mapping: [0, 1] }",
          "shape: [8, 8] dtype: 'bfloat16' dist_attr { dims_mapping: [-1, 0] "
          "partial { mesh_dim: 1 reduce: AVG } }",
          "shape: [5, 0] dtype: 'bool' dist_attr { "
          "multi_dims_mapping { mesh_dims: [1, 0] } multi_dims_mapping {} }"}) {
      const std::string placed =
          absl::StrCat("process_mesh {", mesh, "} tensor {", tensor, "}");
      for (const char* ids : {"", "process_ids: [5, 0]"}) {
        seeds.push_back(
            Seed(kRpcs, FromText<v1::LocateShardsRequest>(placed + ids)));
      }
      auto reshard = FromText<v1::PlanReshardRequest>(
          placed + "target { dims_mapping: [1, 0] }");
      seeds.push_back(Seed(kRpcs, reshard));
      for (const int64_t size : reshard.process_mesh().shape()) {
        v1::Cluster::Link& link = *reshard.mutable_cluster()->add_links();
        link.set_bytes_per_second(1e3 / size);
        link.set_latency_seconds(1e-3);
      }
      ParseText("partial { mesh_dim: 0 reduce: MAX }",
                *reshard.mutable_target());
      seeds.push_back(Seed(kRpcs, reshard));
      *reshard.mutable_cluster() = FromText<v1::Cluster>(
          "hardware { device: 'h100' devices_per_node: 2 "
          "network_bytes_per_second: 1e3 }");
      seeds.push_back(Seed(kRpcs, reshard));
    }
  }
  return seeds;
}

Texts Words() { return absl::StrSplit(AllDTypeNames(), ", "); }

}  // namespace

const Target kTensorCalls = RpcTarget<kRpcs>(Seeds, Words);

}  // namespace shardplan::fuzz
