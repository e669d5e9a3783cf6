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

// In place of a number: an absent operand, or no such node.
inline constexpr int kNone = -1;

// Numbered as on the wire.
enum class Recompute : uint8_t { kUnspecified, kNever, kAlways };

// A stage of a pipeline is a graph of its own. The fields that only such a
// graph has are marked, and count chunks from 0 within the stage.
struct Graph {
  struct Input {
    std::string name;
    TensorSpec tensor;
    bool pinned = false;  // Whether the tensor's dist_attr counts.
    bool parameter = false;
    bool frozen = false;
    bool needs_gradient = false;
    int received_by = kNone;  // In a stage: the chunk that it is sent to.
    bool stays = false;       // It comes from a chunk of the same stage.
    // In a stage, of a weight that it receives: if that is not its own dtype.
    std::optional<DType> gradient_dtype;
    int tied_stages = 0;  // In a stage: how many store it, if it is tied.
  };
  struct Node {
    std::string op;
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    std::vector<Attr> attrs;  // By ascending name. Their text is borrowed.
    std::vector<TensorSpec> output_specs;
    std::string scope;
    Recompute recompute = Recompute::kUnspecified;
    int segment = kNone;  // In a stage, as in the whole graph.
    int chunk = 0;        // In a stage.
  };
  struct Output {
    std::string name;
    std::optional<LooseDistAttr> pin;
    bool sent = false;              // In a stage: it goes to a later chunk,
    bool returns_gradient = false;  // which sends its gradient back.
    bool stays = false;             // That chunk is of the same stage.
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
  std::string name;
};

struct Conventions {
  int zero = 0;
  bool flat_buffers = false;
  bool regather_activations = false;
  bool overlap_activations = false;
};

struct Training {
  struct Pipeline {
    int mesh_dim = 0;
    int virtual_stages = 1;
    std::vector<int> chunk_segments;
  };
  std::string loss;
  std::optional<double> optimizer_bytes_per_element;
  std::vector<std::string> output_gradients;
  std::optional<DType> master_dtype;
  std::optional<DType> compute_dtype;
  std::optional<DType> reduce_dtype;
  int microbatches = 1;
  bool recompute = false;
  bool overlap = false;
  std::optional<Pipeline> pipeline;
  std::optional<Conventions> conventions;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_GRAPH_H_
