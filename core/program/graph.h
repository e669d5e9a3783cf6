// A model as a request states it. graph.proto explains each field.
#ifndef SHARDPLAN_CORE_PROGRAM_GRAPH_H_
#define SHARDPLAN_CORE_PROGRAM_GRAPH_H_

#include <optional>
#include <string>
#include <vector>

#include "core/placement/tensor_spec.h"
#include "core/rules/attrs.h"

namespace shardplan {

// A placement that was stated apart from its tensor. Its mesh dims exist and
// are used once, but it may not fit the tensor's rank or dtype.
struct LooseDistAttr {
  DistAttr dist_attr;  // With no `cuts` at all, no dim is cut.
  // Whether errors should call the cuts multi_dims_mapping or dims_mapping.
  bool multi_dims = false;
};

struct Graph {
  struct Input {
    std::string name;
    TensorSpec tensor;
    bool pinned = false;  // Whether the tensor's dist_attr counts.
    bool parameter = false;
    bool frozen = false;
  };
  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    std::vector<Attr> attrs;  // By ascending name. Their text is borrowed.
    std::vector<TensorSpec> output_specs;
    std::string scope;
  };
  struct Output {
    std::string name;
    std::optional<LooseDistAttr> pin;
  };
  struct Pin {
    std::string tensor;
    LooseDistAttr placement;
    MeshDimSet open_mesh_dims;
  };

  std::vector<Input> inputs;
  std::vector<Node> nodes;
  std::vector<Output> outputs;
  std::vector<Pin> pins;
};

struct Training {
  std::string loss;
  double optimizer_bytes_per_element = 12;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_GRAPH_H_
