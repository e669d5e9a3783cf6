#include "core/reshard/reshard.h"

#include <google/protobuf/arena.h>

#include <cstddef>

#include "core/base/status_macros.h"
#include "server/codec/cost.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"
#include "server/constants/limits.h"
#include "server/handlers/handlers.h"

namespace shardplan::server {

absl::StatusOr<Parts> HandlePlanReshard(const Environment& /*environment*/,
                                        absl::string_view request,
                                        const Stop& stop, ReplyWriter& writer) {
  using ::google::protobuf::Arena;
  alignas(std::max_align_t) char first_block[8 * kKiB];
  Arena arena(first_block, sizeof(first_block));
  auto& message = *Arena::CreateMessage<v1::PlanReshardRequest>(&arena);
  RETURN_IF_ERROR(Parse(request, message));
  ASSIGN_OR_RETURN(const ProcessMesh mesh, DecodeMesh(message.process_mesh()));
  if (!message.has_tensor()) return Missing("tensor");
  TensorSpec tensor;
  absl::Status status = Decode(message.tensor(), mesh, tensor);
  if (!status.ok()) return Within("tensor", status);
  DistAttr target;
  status = DecodeDistAttr(message.target(), mesh, tensor.rank(), tensor.dtype,
                          target);
  if (!status.ok()) return Within("target", status);
  ASSIGN_OR_RETURN(const Cluster cluster,
                   DecodeCluster(message.cluster(), mesh));

  ASSIGN_OR_RETURN(const Reshard reshard,
                   PlanReshard(mesh, cluster, tensor, target, stop));
  auto& response = *Arena::CreateMessage<v1::PlanReshardResponse>(&arena);
  Encode(reshard, *response.mutable_reshard());
  RETURN_IF_ERROR(writer.Append(response));
  return Parts();
}

}  // namespace shardplan::server
