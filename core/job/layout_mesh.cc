#include "core/job/layout_mesh.h"

#include <set>

#include "absl/strings/str_cat.h"

namespace shardplan {

LayoutMesh LayoutMesh::Of(const Layout& layout) {
  LayoutMesh mesh;
  if (layout.pipeline > 1) {
    mesh.shape.push_back(layout.pipeline);
    mesh.dim_names.emplace_back("pp");
  }
  const int model = layout.tensor * layout.context;
  const int experts = layout.expert_tensor * layout.expert;
  const std::set<int, std::greater<>> boundaries = {
      model * layout.data,  model, layout.tensor, experts,
      layout.expert_tensor, 1};
  int outer = *boundaries.begin();
  for (const int inner : boundaries) {
    if (inner == outer) continue;
    const auto dim = static_cast<int>(mesh.shape.size());
    const auto [cuts, name] = inner >= model ? std::pair(&mesh.data, "dp")
                              : inner >= layout.tensor
                                  ? std::pair(&mesh.context, "cp")
                                  : std::pair(&mesh.tensor, "tp");
    const auto [expert_cuts, suffix] =
        inner >= experts ? std::pair(&mesh.expert_data, "")
        : inner >= layout.expert_tensor
            ? std::pair(&mesh.expert, "_ep")
            : std::pair(&mesh.expert_tensor, "_etp");
    cuts->push_back(dim);
    expert_cuts->push_back(dim);
    mesh.shape.push_back(outer / inner);
    mesh.dim_names.push_back(absl::StrCat(name, suffix));
    outer = inner;
  }
  if (mesh.shape.empty()) return {{1}, {"dp"}};
  return mesh;
}

}  // namespace shardplan
