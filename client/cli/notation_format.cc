#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/notation.h"

namespace shardplan::cli {
namespace {

using Partial = v1::TensorDistAttr::Partial;

bool HasUsableNames(const v1::ProcessMesh& mesh) {
  return mesh.dim_names_size() == mesh.shape_size() &&
         std::all_of(mesh.dim_names().begin(), mesh.dim_names().end(), IsName);
}

// The mesh dims that cut tensor dim `dim`, under either mapping.
std::vector<int32_t> Cuts(const v1::TensorDistAttr& attr, int dim) {
  if (dim < attr.multi_dims_mapping_size()) {
    const auto& cuts = attr.multi_dims_mapping(dim).mesh_dims();
    return {cuts.begin(), cuts.end()};
  }
  if (dim < attr.dims_mapping_size() && attr.dims_mapping(dim) >= 0) {
    return {attr.dims_mapping(dim)};
  }
  return {};
}

}  // namespace

std::string FormatMesh(const v1::ProcessMesh& mesh) {
  if (!HasUsableNames(mesh)) return absl::StrJoin(mesh.shape(), "x");
  std::string text;
  for (int dim = 0; dim < mesh.shape_size(); ++dim) {
    absl::StrAppend(&text, dim == 0 ? "" : ",", mesh.dim_names(dim), "=",
                    mesh.shape(dim));
  }
  return text;
}

std::string FormatMeshDims(absl::Span<const int32_t> mesh_dims,
                           const v1::ProcessMesh& mesh,
                           absl::string_view separator) {
  const int names = HasUsableNames(mesh) ? mesh.dim_names_size() : 0;
  return absl::StrJoin(mesh_dims, separator, [&](std::string* out, int dim) {
    out->append(dim >= 0 && dim < names ? mesh.dim_names(dim)
                                        : absl::StrCat(dim));
  });
}

std::string FormatShape(absl::Span<const int64_t> shape) {
  if (shape.empty()) return "scalar";
  return absl::StrJoin(shape, "x", [](std::string* out, int64_t size) {
    out->append(size == -1 ? "?" : absl::StrCat(size));
  });
}

std::string FormatPlacement(const v1::TensorSpec& tensor,
                            const v1::ProcessMesh& mesh) {
  std::vector<std::string> dims;
  for (int dim = 0; dim < tensor.shape_size(); ++dim) {
    const std::vector<int32_t> cuts = Cuts(tensor.dist_attr(), dim);
    dims.push_back(cuts.empty() ? "-" : FormatMeshDims(cuts, mesh, "+"));
  }
  std::string text =
      dims.empty() ? "" : absl::StrCat("[", absl::StrJoin(dims, ","), "]");

  std::map<Partial::Reduce, std::vector<int32_t>> partials;
  for (const Partial& partial : tensor.dist_attr().partial()) {
    const bool unset = partial.reduce() == Partial::REDUCE_UNSPECIFIED;
    partials[unset ? Partial::SUM : partial.reduce()].push_back(
        partial.mesh_dim());
  }
  for (auto& [reduce, mesh_dims] : partials) {
    std::sort(mesh_dims.begin(), mesh_dims.end());
    absl::StrAppend(&text, " ",
                    absl::AsciiStrToLower(Partial::Reduce_Name(reduce)), "(",
                    FormatMeshDims(mesh_dims, mesh), ")");
  }
  return text;
}

std::string FormatTensor(const v1::TensorSpec& tensor,
                         const v1::ProcessMesh& mesh) {
  if (tensor.absent()) return "absent";
  const bool is_default = tensor.dtype().empty() || tensor.dtype() == "float32";
  return absl::StrCat(is_default ? "" : absl::StrCat(tensor.dtype(), ":"),
                      FormatShape(tensor.shape()),
                      FormatPlacement(tensor, mesh));
}

std::string FormatTensor(v1::TensorSpec tensor,
                         const v1::TensorDistAttr& placement,
                         const v1::ProcessMesh& mesh) {
  *tensor.mutable_dist_attr() = placement;
  return FormatTensor(tensor, mesh);
}

}  // namespace shardplan::cli
