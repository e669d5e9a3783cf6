#include "core/placement/text.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardplan {
namespace {

bool IsShortIdentifier(absl::string_view name) {
  constexpr size_t kMaxBytes = 64;
  return !name.empty() && name.size() <= kMaxBytes &&
         !absl::ascii_isdigit(name[0]) &&
         std::all_of(name.begin(), name.end(),
                     [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
}

}  // namespace

PlacementText::PlacementText(std::vector<std::string> dim_names) {
  if (std::all_of(dim_names.begin(), dim_names.end(), IsShortIdentifier)) {
    dim_names_ = std::move(dim_names);
  }
}

template <typename MeshDims>
std::string PlacementText::Join(MeshDims mesh_dims,
                                absl::string_view separator) const {
  std::string text;
  for (const int mesh_dim : mesh_dims) {
    absl::StrAppend(
        &text, text.empty() ? "" : separator,
        dim_names_.empty() ? absl::StrCat(mesh_dim) : dim_names_[mesh_dim]);
  }
  return text;
}

std::string PlacementText::Format(MeshDimSet mesh_dims) const {
  return Join(mesh_dims, ",");
}

std::string PlacementText::Format(Cuts cuts) const {
  return cuts.empty() ? "-" : Join(cuts, "+");
}

std::string PlacementText::Format(const DistAttr& dist_attr) const {
  const auto append = [this](std::string* out, Cuts cuts) {
    out->append(Format(cuts));
  };
  std::string text =
      absl::StrCat("[", absl::StrJoin(dist_attr.cuts, ",", append), "]");
  for (const Reduce kind : kEveryKind) {
    MeshDimSet mesh_dims;
    for (const int mesh_dim : dist_attr.partials.mesh_dims()) {
      if (dist_attr.partials[mesh_dim] == kind) mesh_dims.insert(mesh_dim);
    }
    if (mesh_dims.empty()) continue;
    absl::StrAppend(&text, " ", absl::AsciiStrToLower(ReduceName(kind)), "(",
                    Format(mesh_dims), ")");
  }
  return text;
}

}  // namespace shardplan
