#include "server/codec/placement.h"

#include <algorithm>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using Partial = v1::TensorDistAttr::Partial;
static_assert(static_cast<int>(Reduce::kSum) == Partial::SUM &&
              static_cast<int>(Reduce::kAll) == Partial::Reduce_MAX);

// Adds `count` elements for the caller to fill. Adding them one by one costs a
// call into the library for each.
template <typename T>
T* Grow(google::protobuf::RepeatedField<T>& field, size_t count) {
  field.Reserve(field.size() + static_cast<int>(count));
  return field.AddNAlreadyReserved(static_cast<int>(count));
}

absl::Status CheckNames(const v1::ProcessMesh& message) {
  const auto& names = message.dim_names();
  if (!names.empty() && names.size() != message.shape_size()) {
    return Invalid("dim_names: got ", names.size(), " names, but the mesh has ",
                   message.shape_size(), " dims");
  }
  for (int i = 0; i < names.size(); ++i) {
    if (names[i].empty() ||
        std::count(names.begin(), names.begin() + i, names[i]) > 0) {
      return Invalid(Indexed("dim_names", i), ": got ", Quote(names[i]),
                     ", but names must be distinct and not empty");
    }
  }
  return absl::OkStatus();
}

// Reads one placement, in which each mesh dim may have one use.
class DistAttrDecoder {
 public:
  // `dist_attr` has the tensor's rank and is otherwise new. Without a `dtype`,
  // any kind of partial passes.
  DistAttrDecoder(const ProcessMesh& mesh, std::optional<DType> dtype,
                  DistAttr& dist_attr)
      : mesh_(mesh), dtype_(dtype), dist_attr_(dist_attr) {}

  absl::Status Decode(const v1::TensorDistAttr& message) {
    RETURN_IF_ERROR(CheckKnownFields(message));
    RETURN_IF_ERROR(DecodeCuts(message));
    for (int i = 0; i < message.partial_size(); ++i) {
      const absl::Status status = DecodePartial(message.partial(i));
      if (!status.ok()) return Within(Indexed("partial", i), status);
    }
    return absl::OkStatus();
  }

 private:
  absl::Status DecodeCuts(const v1::TensorDistAttr& message) {
    const int single = message.dims_mapping_size();
    const int multi = message.multi_dims_mapping_size();
    if (single > 0 && multi > 0) {
      return Invalid(
          "multi_dims_mapping: got it beside dims_mapping, but only "
          "one may be set");
    }
    auto& cuts = dist_attr_.cuts;
    if (single + multi > 0 && single + multi != std::ssize(cuts)) {
      return Invalid(single > 0 ? "dims_mapping" : "multi_dims_mapping",
                     ": got length ", single + multi,
                     ", but the tensor has rank ", cuts.size());
    }
    for (int dim = 0; dim < single; ++dim) {
      const int mesh_dim = message.dims_mapping(dim);
      if (mesh_dim == -1) continue;
      if (!AddMeshDim(mesh_, mesh_dim, used_)) {
        return CannotAddMeshDim(Indexed("dims_mapping", dim), mesh_, mesh_dim);
      }
      cuts[dim].push_back(mesh_dim);
    }
    for (int dim = 0; dim < multi; ++dim) {
      const absl::Status status =
          DecodeMeshDims(message.multi_dims_mapping(dim), cuts[dim]);
      if (!status.ok()) {
        return Within(Indexed("multi_dims_mapping", dim), status);
      }
    }
    return absl::OkStatus();
  }

  absl::Status DecodeMeshDims(const v1::TensorDistAttr::MeshDims& message,
                              Cuts& cuts) {
    for (const int mesh_dim : message.mesh_dims()) {
      if (!AddMeshDim(mesh_, mesh_dim, used_)) {
        return CannotAddMeshDim(Indexed("mesh_dims", cuts.size()), mesh_,
                                mesh_dim);
      }
      cuts.push_back(mesh_dim);
    }
    return CheckKnownFields(message);
  }

  absl::Status DecodePartial(const Partial& message) {
    RETURN_IF_ERROR(CheckKnownFields(message));
    if (!AddMeshDim(mesh_, message.mesh_dim(), used_)) {
      return CannotAddMeshDim("mesh_dim", mesh_, message.mesh_dim());
    }
    if (!Partial::Reduce_IsValid(message.reduce())) {
      return UnknownValue("reduce", message.reduce(), Partial::Reduce_MAX);
    }
    const Reduce kind =
        std::max(static_cast<Reduce>(message.reduce()), Reduce::kSum);
    Partials& partials = dist_attr_.partials;
    if (dtype_.has_value() && !CanHold(*dtype_, kind)) {
      return Invalid("reduce: got ", ReduceName(kind), " on ",
                     DTypeName(*dtype_), ", but it needs a ",
                     kind == Reduce::kAvg ? "floating or complex" : "bool",
                     " tensor");
    }
    if (!partials.CanMixWith(kind)) {
      return Invalid("reduce: got ", ReduceName(kind), " beside ",
                     ReduceName(partials[*partials.mesh_dims().begin()]),
                     ", but only SUM and AVG may mix");
    }
    partials.Add(message.mesh_dim(), kind);
    return absl::OkStatus();
  }

  const ProcessMesh& mesh_;
  std::optional<DType> dtype_;
  DistAttr& dist_attr_;
  MeshDimSet used_;
};

}  // namespace

absl::StatusOr<ProcessMesh> DecodeMesh(const v1::ProcessMesh& message) {
  absl::StatusOr<ProcessMesh> mesh =
      ProcessMesh::Create(message.shape(), message.process_ids());
  absl::Status status = CheckKnownFields(message);
  if (status.ok()) status = mesh.ok() ? CheckNames(message) : mesh.status();
  if (!status.ok()) mesh = Within("process_mesh", status);
  return mesh;
}

absl::Status CannotAddMeshDim(absl::string_view field, const ProcessMesh& mesh,
                              int mesh_dim) {
  if (mesh_dim < 0 || mesh_dim >= mesh.rank()) {
    return Invalid(field, ": got mesh dim ", mesh_dim, ", but the mesh has ",
                   mesh.rank(), mesh.rank() == 1 ? " dim" : " dims");
  }
  return Invalid(field, ": got mesh dim ", mesh_dim,
                 " twice, but a tensor may use it once");
}

absl::Status Decode(const v1::TensorSpec& message, const ProcessMesh& mesh,
                    TensorSpec& tensor) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  tensor.absent = message.absent();
  if (tensor.absent &&
      (!message.shape().empty() || message.dist_attr().ByteSizeLong() > 0)) {
    return Invalid("absent: got true, but the tensor has a shape or placement");
  }
  RETURN_IF_ERROR(CheckShape(message.shape()));
  for (const int64_t size : message.shape()) {
    tensor.shape.push_back(size);
    tensor.dist_attr.cuts.emplace_back();
  }
  if (!message.dtype().empty()) {
    const std::optional<DType> dtype = ParseDType(message.dtype());
    if (!dtype.has_value()) {
      return Invalid("dtype: got ", Quote(message.dtype()),
                     ", but expected one of ", AllDTypeNames());
    }
    tensor.dtype = *dtype;
  }
  const absl::Status status =
      DistAttrDecoder(mesh, tensor.dtype, tensor.dist_attr)
          .Decode(message.dist_attr());
  return status.ok() ? status : Within("dist_attr", status);
}

absl::Status DecodeTensors(
    absl::string_view field,
    const google::protobuf::RepeatedPtrField<v1::TensorSpec>& messages,
    const ProcessMesh& mesh, TensorSpecs& tensors) {
  if (messages.size() > kMaxOperands.value) {
    return PastLimit(field, messages.size(), "tensors", kMaxOperands);
  }
  for (int i = 0; i < messages.size(); ++i) {
    const absl::Status status =
        Decode(messages[i], mesh, tensors.emplace_back());
    if (!status.ok()) return Within(Indexed(field, i), status);
  }
  return absl::OkStatus();
}

absl::Status DecodeDistAttr(const v1::TensorDistAttr& message,
                            const ProcessMesh& mesh, int rank,
                            std::optional<DType> dtype, DistAttr& dist_attr) {
  dist_attr.cuts.resize(rank);
  return DistAttrDecoder(mesh, dtype, dist_attr).Decode(message);
}

void Encode(const DistAttr& dist_attr, v1::TensorDistAttr& message) {
  if (std::any_of(dist_attr.cuts.begin(), dist_attr.cuts.end(),
                  [](Cuts cuts) { return cuts.size() > 1; })) {
    for (const Cuts cuts : dist_attr.cuts) {
      auto& entry = *message.add_multi_dims_mapping();
      for (const int mesh_dim : cuts) entry.add_mesh_dims(mesh_dim);
    }
  } else {
    std::transform(dist_attr.cuts.begin(), dist_attr.cuts.end(),
                   Grow(*message.mutable_dims_mapping(), dist_attr.cuts.size()),
                   [](Cuts cuts) { return cuts.empty() ? -1 : *cuts.begin(); });
  }
  for (const int mesh_dim : dist_attr.partials.mesh_dims()) {
    Partial& partial = *message.add_partial();
    partial.set_mesh_dim(mesh_dim);
    partial.set_reduce(
        static_cast<Partial::Reduce>(dist_attr.partials[mesh_dim]));
  }
}

void Encode(const TensorSpec& tensor, v1::TensorSpec& message) {
  if (tensor.absent) return message.set_absent(true);
  std::copy(tensor.shape.begin(), tensor.shape.end(),
            Grow(*message.mutable_shape(), tensor.shape.size()));
  const absl::string_view dtype = DTypeName(tensor.dtype);
  // The setter would copy it twice.
  message.mutable_dtype()->append(dtype.data(), dtype.size());
  Encode(tensor.dist_attr, *message.mutable_dist_attr());
}

}  // namespace shardplan::server
