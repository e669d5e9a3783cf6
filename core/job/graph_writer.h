// Collects a graph whose tensors are named after their scopes.
#ifndef SHARDPLAN_CORE_JOB_GRAPH_WRITER_H_
#define SHARDPLAN_CORE_JOB_GRAPH_WRITER_H_

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "core/placement/mesh.h"
#include "core/program/graph.h"

namespace shardplan {

// The mesh dims that cut each dim of a tensor.
using DimCuts = absl::InlinedVector<Cuts, 6>;

// Methods return the names of the tensors that they add.
class GraphWriter {
 public:
  using Name = std::string;
  using Attributes = std::vector<Attr>;

  explicit GraphWriter(Shape mesh_shape) : mesh_shape_(std::move(mesh_shape)) {}

  Graph Finish() && { return std::move(graph_); }

  // Both hold for the nodes that follow.
  void Enter(std::string scope, Recompute recompute);
  Recompute recompute() const { return recompute_; }
  void SetRecomputeFromHere(Recompute recompute) { recompute_ = recompute; }
  // Changes that for the latest node.
  void SetRecompute(Recompute recompute) {
    graph_.nodes.back().recompute = recompute;
  }

  Name Data(absl::string_view name, Shape shape, DType dtype, DimCuts cuts);
  // A parameter in bfloat16. It is read as `cuts` says, and stored cut by
  // `sharers` too, along the dim where that wastes least.
  Name Weight(absl::string_view name, Shape shape, DimCuts cuts, Cuts sharers);

  // Names the first `results` of its results.
  std::vector<Name> Node(absl::string_view op, std::vector<Name> inputs,
                         int results, Attributes attrs = {});
  Name Op(absl::string_view op, std::vector<Name> inputs,
          Attributes attrs = {}) {
    return Node(op, std::move(inputs), 1, std::move(attrs))[0];
  }
  // A size of 0 is copied from `x`.
  Name Reshape(Name x, IntList shape) {
    return Op("reshape", {std::move(x)}, {{"shape", std::move(shape)}});
  }

  // Pins `x` as it is produced.
  Name Pin(Name x, DimCuts cuts, Cuts summed = {});
  // Reshards `x`. The backward pass finds the result, unless the scope is
  // recomputed whole.
  Name Move(Name x, DimCuts cuts, bool recomputed);

 private:
  int64_t Pieces(Cuts cuts) const;

  const Shape mesh_shape_;
  Graph graph_;
  std::string scope_;
  size_t scope_start_ = 0;  // Its first node.
  Recompute recompute_ = Recompute::kUnspecified;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_GRAPH_WRITER_H_
