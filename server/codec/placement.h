// Meshes and tensors, between the wire and the core. Decoding establishes all
// that the core takes for granted. Errors are about the message's own fields.
#ifndef SHARDPLAN_SERVER_CODEC_PLACEMENT_H_
#define SHARDPLAN_SERVER_CODEC_PLACEMENT_H_

#include <optional>

#include "absl/status/statusor.h"
#include "core/placement/mesh.h"
#include "core/placement/tensor_spec.h"
#include "shardplan/v1/placement.pb.h"

namespace shardplan::server {

// The mesh borrows from `message`. Errors are about "process_mesh".
absl::StatusOr<ProcessMesh> DecodeMesh(const v1::ProcessMesh& message);

// Fails if `mesh_dim` does not exist or is in `mesh_dims` already.
inline bool AddMeshDim(const ProcessMesh& mesh, int mesh_dim,
                       MeshDimSet& mesh_dims) {
  if (mesh_dim < 0 || mesh_dim >= mesh.rank() || mesh_dims.contains(mesh_dim)) {
    return false;
  }
  mesh_dims.insert(mesh_dim);
  return true;
}
// Says why AddMeshDim failed.
absl::Status CannotAddMeshDim(absl::string_view field, const ProcessMesh& mesh,
                              int mesh_dim);

// Fills a new `tensor`.
absl::Status Decode(const v1::TensorSpec& message, const ProcessMesh& mesh,
                    TensorSpec& tensor);

// Adds an op's inputs or outputs to `tensors`. Errors are about `field`.
absl::Status DecodeTensors(
    absl::string_view field,
    const google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages,
    const ProcessMesh& mesh, TensorSpecs& tensors);

// Fills a new `dist_attr` for a tensor of `rank` and, if it is known, `dtype`.
absl::Status DecodeDistAttr(const v1::TensorDistAttr& message,
                            const ProcessMesh& mesh, int rank,
                            std::optional<DType> dtype, DistAttr& dist_attr);

// These fill a new or cleared `message`.
void Encode(const DistAttr& dist_attr, v1::TensorDistAttr& message);
void Encode(const TensorSpec& tensor, v1::TensorSpec& message);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_PLACEMENT_H_
