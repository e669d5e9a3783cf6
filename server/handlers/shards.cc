#include "core/placement/shards.h"

#include <google/protobuf/arena.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/base/status_macros.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"
#include "server/handlers/handlers.h"
#include "shardplan/v1/shards.pb.h"

namespace shardplan::server {
namespace {

constexpr int64_t kShardsPerPart = 2048;

// The reply's parts are runs of shards, and then each mesh dim's groups.
class Locator {
 public:
  absl::Status Start(absl::string_view bytes) {
    RETURN_IF_ERROR(Parse(bytes, request_));
    ASSIGN_OR_RETURN(mesh_, DecodeMesh(request_.process_mesh()));
    if (!request_.has_tensor()) return Missing("tensor");
    absl::Status status = Decode(request_.tensor(), *mesh_, tensor_);
    if (status.ok()) status = CheckLocatable(tensor_);
    if (!status.ok()) return Within("tensor", status);
    ASSIGN_OR_RETURN(positions_, FindPositions(*mesh_, request_.process_ids()));
    return absl::OkStatus();
  }

  int part_count() const { return shard_parts() + mesh_->rank(); }

  absl::Status Write(int part, ReplyWriter& writer) const {
    google::protobuf::Arena arena;
    auto& response =
        *google::protobuf::Arena::CreateMessage<v1::LocateShardsResponse>(
            &arena);
    if (part < shard_parts()) {
      AddShards(absl::MakeConstSpan(positions_)
                    .subspan(part * kShardsPerPart, kShardsPerPart),
                response);
    } else {
      AddGroups(part - shard_parts(), *response.add_groups());
    }
    return writer.Append(response);
  }

 private:
  int shard_parts() const {
    return static_cast<int>(CeilDivide(std::ssize(positions_), kShardsPerPart));
  }

  void AddShards(absl::Span<const int64_t> positions,
                 v1::LocateShardsResponse& response) const {
    for (const int64_t position : positions) {
      const ShardBox box = LocateShard(*mesh_, tensor_, position);
      auto& shard = *response.add_shards();
      shard.set_process_id(mesh_->ProcessId(position));
      shard.mutable_offset()->Add(box.offset.begin(), box.offset.end());
      shard.mutable_shape()->Add(box.shape.begin(), box.shape.end());
    }
  }

  void AddGroups(int mesh_dim, v1::LocateShardsResponse::Groups& groups) const {
    const int64_t stride = mesh_->Stride(mesh_dim);
    for (const int64_t first : FindGroups(*mesh_, mesh_dim, positions_)) {
      auto& group = *groups.add_groups();
      for (int64_t i = 0; i < mesh_->size(mesh_dim); ++i) {
        group.add_process_ids(mesh_->ProcessId(first + i * stride));
      }
    }
  }

  v1::LocateShardsRequest request_;
  std::optional<ProcessMesh> mesh_;  // Borrows from the request.
  TensorSpec tensor_;
  std::vector<int64_t> positions_;
};

}  // namespace

absl::StatusOr<Parts> HandleLocateShards(const Environment& /*environment*/,
                                         absl::string_view request,
                                         const Stop& /*stop*/,
                                         ReplyWriter& /*writer*/) {
  const auto locator = std::make_shared<Locator>();
  RETURN_IF_ERROR(locator->Start(request));
  return Parts{locator->part_count(),
               [locator](int part, const Stop& /*stop*/, ReplyWriter& writer) {
                 return locator->Write(part, writer);
               }};
}

}  // namespace shardplan::server
