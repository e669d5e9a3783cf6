// Draws small graphs from a seed.
#ifndef SHARDPLAN_TESTS_CORE_SEARCH_RANDOM_MODEL_H_
#define SHARDPLAN_TESTS_CORE_SEARCH_RANDOM_MODEL_H_

#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/core/support/model.h"

namespace shardplan {

// Of a training step.
enum Feature {
  kPrecision = 1,
  kAccumulation = 2,
  kRecomputation = 4,
  kOverlap = 8,
  kOutputGradients = 16,
  kAllFeatures = 31,
};

struct Family {
  const char* name;
  Shape mesh;
  bool training;
  int nodes;
  int graphs;
  bool one_hub = false;  // Most nodes read one tensor.
  int features = 0;
};

// Every tensor is [rows, columns] or its transpose.
class RandomModel {
 public:
  RandomModel(const Family& family, int seed)
      : family_(family), random_(seed) {}

  Model Make() {
    model_.mesh = family_.mesh;
    for (size_t i = 0; i < model_.mesh.size(); ++i) {
      model_.cluster.links.push_back({Rate(), Below(2) * 10 / Rate()});
    }
    // Now and then, kernels cost little beside reshards.
    const double speedup = Below(5) == 0 ? 1e5 : 1;
    model_.cluster.flops_per_second = speedup * Rate();
    model_.cluster.memory_bytes_per_second = speedup * Rate();
    NewInput({4 + Below(3), 3 + Below(6)}, /*parameter=*/true);
    for (int i = 0; i < family_.nodes; ++i) AddNode();
    const std::string last = tensors_.back().name;
    if (family_.training) {
      model_.TrainOn(last).query.training->optimizer_bytes_per_element =
          Below(5);
      AddFeatures(*model_.query.training);
    } else if (Below(2) == 0) {
      model_.Output(last);
    } else {
      model_.Output(last, Placement());
    }
    if (Below(4) == 0) model_.Output(Any().name, Placement());
    return model_;
  }

 private:
  struct Named {
    std::string name;
    Shape shape;
  };

  int Below(int end) { return static_cast<int>(random_() % end); }
  double Rate() { return 100.0 * (1 << Below(6)); }

  void AddFeatures(Training& training) {
    if (family_.features == 0) return;
    Graph& graph = model_.query.graph;
    int layer = 0;
    for (Graph::Node& node : graph.nodes) {
      node.scope = absl::StrCat("layer.", layer);
      // Replays need long segments, and overlap needs many.
      layer += static_cast<int>(
          Below((family_.features & kRecomputation) != 0 ? 5 : 2) == 0);
    }
    if ((family_.features & kPrecision) != 0) {
      training.compute_dtype = DType::kBFloat16;
      if (Below(3) == 0) training.reduce_dtype = DType::kBFloat16;
    }
    if ((family_.features & kAccumulation) != 0)
      training.microbatches = 2 + Below(6);
    if ((family_.features & kRecomputation) != 0) {
      training.recompute = Below(5) != 0;
      for (Graph::Node& node : graph.nodes) {
        if (Below(6) == 0)
          node.recompute = static_cast<Recompute>(1 + Below(2));
      }
    }
    training.overlap = (family_.features & kOverlap) != 0;
    if ((family_.features & kOutputGradients) != 0) {
      graph.nodes.pop_back();
      graph.outputs = {{tensors_.back().name}};
      training.loss.clear();
      training.output_gradients = {tensors_.back().name};
      for (Graph::Input& input : graph.inputs) {
        input.needs_gradient = !input.parameter && Below(2) == 0;
      }
    }
  }

  DistAttr Placement() {
    std::vector<std::vector<int>> cuts(2);
    std::vector<int> summed;
    for (int mesh_dim = 0; mesh_dim < std::ssize(model_.mesh); ++mesh_dim) {
      const int role = Below(7);
      if (role < 4) cuts[role % 2].push_back(mesh_dim);
      if (role == 4) summed.push_back(mesh_dim);
    }
    return Placed(cuts, summed);
  }

  std::string NewInput(const Shape& shape, bool parameter) {
    tensors_.push_back({absl::StrCat("t", tensors_.size()), shape});
    model_.Input(tensors_.back().name, shape);
    model_.query.graph.inputs.back().parameter = parameter;
    if (Below(3) == 0) model_.At(Placement());
    return tensors_.back().name;
  }

  Named Any() {
    if (family_.one_hub && Below(4) != 0) return tensors_[0];
    return tensors_[Below(static_cast<int>(tensors_.size()))];
  }

  std::string Shaped(const Shape& shape) {
    for (int attempt = 0; attempt < 3; ++attempt) {
      if (const Named other = Any(); other.shape == shape) return other.name;
    }
    return NewInput(shape, /*parameter=*/Below(2) == 0);
  }

  // In training each node reads the one before, so that the loss needs all.
  void AddNode() {
    const auto [x, shape] =
        family_.training || Below(2) == 0 ? tensors_.back() : Any();
    Shape result = shape;
    std::string call;
    std::vector<Attr> attrs;
    switch (Below(family_.one_hub ? 3 : 9)) {
      case 0:
        call = absl::StrCat("add(", x, ", ", Shaped(shape), ")");
        break;
      case 1:
        call = absl::StrCat("multiply(", x, ", ", Shaped(shape), ")");
        break;
      case 2:
      case 3:
        call = absl::StrCat("matmul(", x, ", ", Shaped(shape), ")");
        attrs = {{"transpose_y", true}};
        result[1] = shape[0];
        break;
      case 4:
      case 5:
        call = absl::StrCat("transpose(", x, ")");
        attrs = {{"perm", IntList{1, 0}}};
        result = {shape[1], shape[0]};
        break;
      case 6:
        call = absl::StrCat("reshape(", x, ")");
        result = {shape[1], shape[0]};
        attrs = {{"shape", result}};
        break;
      case 7:
        call = absl::StrCat(Below(2) == 0 ? "softmax(" : "cumsum(", x, ")");
        attrs = {{"axis", static_cast<double>(Below(2))}};
        break;
      default:
        call = absl::StrCat(Below(2) == 0 ? "tanh(" : "gelu(", x, ")");
    }
    tensors_.push_back({absl::StrCat("t", tensors_.size()), result});
    model_.Node(absl::StrCat(tensors_.back().name, " = ", call), attrs);
    if (Below(family_.one_hub ? 2 : 6) != 0) return;
    const DistAttr pin = Placement();
    const bool open = pin == Placed({{}, {}}) && model_.mesh.size() > 1;
    model_.Pin(tensors_.back().name, pin, open ? MeshDimSet{0} : MeshDimSet());
  }

  const Family& family_;
  std::mt19937 random_;
  Model model_;
  std::vector<Named> tensors_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SEARCH_RANDOM_MODEL_H_
