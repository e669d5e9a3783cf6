#include "client/cli/slips.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::cli {
namespace {

using google::protobuf::DynamicCastToGenerated;

bool IsPlaced(const v1::TensorDistAttr& placement) {
  return placement.partial_size() > 0 ||
         absl::c_any_of(placement.dims_mapping(),
                        [](int mesh_dim) { return mesh_dim >= 0; }) ||
         absl::c_any_of(placement.multi_dims_mapping(), [](const auto& cuts) {
           return cuts.mesh_dims_size() > 0;
         });
}

absl::Status CheckDirection(const v1::InferSpmdRequest& request) {
  if (request.direction() != v1::InferSpmdRequest::DIRECTION_UNSPECIFIED) {
    return absl::OkStatus();
  }
  for (int i = 0; i < request.outputs_size(); ++i) {
    if (!IsPlaced(request.outputs(i).dist_attr())) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        "outputs[", i,
        "]: got a placement, which would be ignored; give only the shape, or "
        "follow it with --reverse, which in a file is \"direction\": "
        "\"REVERSE\""));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckSlips(const google::protobuf::Message& request) {
  if (const auto* op = DynamicCastToGenerated<v1::InferSpmdRequest>(&request)) {
    return CheckDirection(*op);
  }
  const auto* field = request.GetDescriptor()->FindFieldByName("request");
  if (field == nullptr) return absl::OkStatus();
  absl::Status status =
      CheckSlips(request.GetReflection()->GetMessage(request, field));
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("request.", status.message())};
}

}  // namespace shardplan::cli
