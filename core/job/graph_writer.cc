#include "core/job/graph_writer.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "core/job/layout_mesh.h"

namespace shardplan {

void GraphWriter::Enter(std::string scope, Recompute recompute) {
  scope_ = std::move(scope);
  scope_start_ = graph_.nodes.size();
  recompute_ = recompute;
}

int64_t GraphWriter::Pieces(Cuts cuts) const {
  int64_t pieces = 1;
  for (const int mesh_dim : cuts) pieces *= mesh_shape_[mesh_dim];
  return pieces;
}

GraphWriter::Name GraphWriter::Data(absl::string_view name, Shape shape,
                                    DType dtype, DimCuts cuts) {
  graph_.inputs.push_back(
      {.name = std::string(name),
       .tensor = {std::move(shape), {std::move(cuts)}, dtype},
       .pinned = true});
  return graph_.inputs.back().name;
}

GraphWriter::Name GraphWriter::Weight(absl::string_view name, Shape shape,
                                      DimCuts cuts, Cuts sharers) {
  const auto padding = [&](size_t dim) {
    const int64_t pieces = Pieces(cuts[dim] + sharers);
    const int64_t padded = CeilDivide(shape[dim], pieces) * pieces;
    return std::pair(
        static_cast<double>(padded) / static_cast<double>(shape[dim]),
        cuts[dim].size());
  };
  size_t best = 0;
  for (size_t dim = 1; dim < shape.size(); ++dim) {
    if (padding(dim) < padding(best)) best = dim;
  }
  cuts[best].Append(sharers);
  Data(absl::StrCat(scope_, ".", name), std::move(shape), DType::kBFloat16,
       std::move(cuts));
  graph_.inputs.back().parameter = true;
  return graph_.inputs.back().name;
}

std::vector<GraphWriter::Name> GraphWriter::Node(absl::string_view op,
                                                 std::vector<Name> inputs,
                                                 int results,
                                                 Attributes attrs) {
  absl::c_sort(attrs,
               [](const Attr& a, const Attr& b) { return a.name < b.name; });
  std::vector<Name> outputs(
      results,
      absl::StrCat(scope_, ".", op, "_", graph_.nodes.size() - scope_start_));
  for (int i = 1; i < results; ++i) absl::StrAppend(&outputs[i], "_", i);
  graph_.nodes.push_back({.op = std::string(op),
                          .inputs = std::move(inputs),
                          .outputs = outputs,
                          .attrs = std::move(attrs),
                          .scope = scope_,
                          .recompute = recompute_});
  return outputs;
}

GraphWriter::Name GraphWriter::Pin(Name x, DimCuts cuts, Cuts summed) {
  DistAttr dist_attr = {std::move(cuts)};
  for (const int mesh_dim : summed) {
    dist_attr.partials.Add(mesh_dim, Reduce::kSum);
  }
  graph_.pins.push_back({x, {std::move(dist_attr)}});
  return x;
}

GraphWriter::Name GraphWriter::Move(Name x, DimCuts cuts, bool recomputed) {
  Name moved = Reshape(std::move(x), IntList(cuts.size()));
  if (!recomputed) SetRecompute(Recompute::kNever);
  return Pin(std::move(moved), std::move(cuts));
}

}  // namespace shardplan
