// A checked graph, with numbers for names. Training adds its backward pass.
#ifndef SHARDPLAN_CORE_PROGRAM_PROGRAM_H_
#define SHARDPLAN_CORE_PROGRAM_PROGRAM_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/placement/tensor_spec.h"
#include "core/program/graph.h"
#include "core/program/schedule.h"
#include "core/rules/rule.h"

namespace shardplan {

using Ids = absl::InlinedVector<int, 4>;

// These two enums are numbered as on the wire, where each value is explained.
enum class Role : uint8_t {
  kForward = 1,
  kSeed,
  kZeros,
  kGradient,
  kSum,
  kReplay,
  kAccumulate,
  kGiven,
};

// What a tensor of a gradient node is to its forward node.
struct Tie {
  enum class Kind { kInput = 1, kOutput, kOutputGradient, kInputGradient };
  Kind kind;
  int slot;
};
using Ties = absl::InlinedVector<Tie, 4>;

// A weight is a parameter, or is computed from weights alone. A gradient here
// is a weight's, and all else is an activation.
enum class TensorKind : uint8_t { kActivation, kWeight, kGradient };

// A rule applied to operands of certain types. Repeated layers share theirs.
struct TypedOp {
  const Rule* rule;
  std::vector<Attr> attrs;
  TensorSpecs inputs;  // Replicated.
  Signature signature;
  Ids input_types;
  Ids output_types;
  // By slot, if it is the gradient of another.
  Ties input_ties;
  Ties output_ties;
};

// What a caller demands of a tensor as it is produced.
struct Pin {
  DistAttr dist_attr;
  MeshDimSet open_mesh_dims;
  std::string field;  // Where the request says so.

  bool Admits(const DistAttr& placement) const;
};

struct Tensor {
  std::string name;  // Empty if nothing reads it.
  int type;
  int producer = kNone;  // A node. None for an input.
  int slot = 0;          // Among the producer's outputs.
  int pin = kNone;
  TensorKind kind = TensorKind::kActivation;
  // Whether it is held throughout, as accumulators and most inputs are.
  bool persistent = false;
  int received_by = kNone;  // The chunk to which an earlier one sends it.
  double state_bytes_per_element = 0;  // The optimizer's, and master weights.

  bool is_accumulator() const { return persistent && producer != kNone; }
};

struct Node {
  int op;       // Into Program::ops.
  Ids inputs;   // Tensors.
  Ids outputs;  // Tensors, one for each of the signature's.
  Role role = Role::kForward;
  int backward_of = kNone;
  int gradient = kNone;  // Of a forward node: its node of Role::kGradient.
  // Likewise for Role::kReplay. That node has the same inputs and outputs, and
  // a plan need not run it.
  int replay = kNone;
  Recompute recompute = Recompute::kUnspecified;
  int given_for = kNone;  // Of Role::kGiven: the output.
  // In whose pass it runs.
  int segment = 0;
  int chunk = 0;
};

// A tensor that is held to the end, unless it is sent.
struct Output {
  int tensor;
  std::optional<DistAttr> pin;
  int gradient_of = kNone;  // The input that it ends placed like.
  bool sent = false;        // To another chunk, at the end of its pass.
  bool stays = false;       // That chunk is of the same stage.
  bool gets_gradient = false;
  int tied_stages = 0;  // Over which this gradient is summed, once in a step.
};

// A node that is yet to be checked.
struct NodeCall {
  const Rule* rule;
  Ids inputs;  // Tensors.
  std::vector<Attr> attrs;
  absl::Span<const TensorSpec> output_specs;
  // Of a node's gradient: the node's op. Then `output_specs` also decide
  // the results' dtypes, and leave out those that are not needed.
  int gradient_of = kNone;
};

class Program {
 public:
  std::deque<TensorSpec> types;  // Distinct, and replicated.
  std::deque<TypedOp> ops;
  std::vector<Pin> pins;
  std::vector<Tensor> tensors;  // The inputs, then in order of production.
  std::vector<Node> nodes;      // The graph's nodes, then the backward pass.
  std::vector<Output> outputs;
  int input_count = 0;
  int forward_nodes = 0;
  Schedule schedule;
  // These three are as in the request.
  bool overlap = false;
  bool fused = false;
  std::optional<Conventions> conventions;

  bool HasFlatBuffers() const {
    return conventions && conventions->flat_buffers;
  }
  const TensorSpec& TypeOf(int tensor) const {
    return types[tensors[tensor].type];
  }
  // There is a forward node.
  int SegmentCount() const { return nodes[forward_nodes - 1].segment + 1; }
  const TypedOp& OpOf(int node) const { return ops[nodes[node].op]; }
  const Pin* PinOf(int tensor) const {
    const bool pinned = tensor != kNone && tensors[tensor].pin != kNone;
    return pinned ? &pins[tensors[tensor].pin] : nullptr;
  }
  bool IsGradient(int node) const {
    return nodes[node].role == Role::kGradient;
  }

  // Whether the forward node runs again whenever its results are needed late.
  // A view has no memory to keep, and its replay costs nothing.
  bool MustReplay(int node) const {
    return nodes[node].replay != kNone &&
           (nodes[node].recompute == Recompute::kAlways ||
            OpOf(node).signature.is_view);
  }

  // Returns the new tensor, which has no name.
  int AddInput(const TensorSpec& spec);
  // Adds a node and its results, which have no names. Errors are about the
  // fields of a node.
  absl::Status AddNode(NodeCall call, Role role = Role::kForward,
                       int backward_of = kNone);

  // Keeps these nodes, in this order. It starts with all the forward nodes, and
  // leaves out only replays.
  void Rearrange(const std::vector<int>& order);

  // Gives the tensor the name `stem`, or if that is taken, a longer one.
  void NameUniquely(int tensor, const std::string& stem);
  // Returns false if the name is taken.
  bool Name(int tensor, absl::string_view name);
  // kNone if no tensor has that name.
  int Find(absl::string_view name) const;

  // Such as "matmul('x', 'w')", for errors.
  std::string Describe(absl::string_view op, const Ids& inputs) const;

 private:
  int InternType(ShapeView shape, DType dtype);
  absl::StatusOr<int> InternOp(NodeCall& call);

  absl::flat_hash_map<std::string, int> tensor_named_;
  absl::flat_hash_map<std::pair<Shape, DType>, int> type_ids_;
  absl::flat_hash_map<std::string, int> op_ids_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_PROGRAM_H_
