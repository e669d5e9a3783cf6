// A checked graph, with numbers for names. Training adds its backward pass.
#ifndef SHARDPLAN_CORE_GRAPH_PROGRAM_H_
#define SHARDPLAN_CORE_GRAPH_PROGRAM_H_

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
#include "core/rules/rule.h"

namespace shardplan {

// In place of a number: an absent operand, or no such step.
inline constexpr int kNone = -1;

using Ids = absl::InlinedVector<int, 4>;

// A rule applied to operands of certain types. Repeated layers share theirs.
struct Kernel {
  // What an operand of a gradient kernel is to its forward kernel.
  struct Tie {
    enum class Kind { kInput, kResult, kResultGradient };
    Kind kind;
    int slot;
  };

  const Rule* rule;
  std::vector<Attr> attrs;
  TensorSpecs inputs;  // Replicated.
  Signature signature;
  Ids input_types;
  Ids output_types;
  absl::InlinedVector<Tie, 4> ties;  // By input, if it is a step's gradient.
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
  int producer = kNone;  // A step. None for an input.
  int slot = 0;          // Among the producer's outputs.
  int pin = kNone;
  double state_bytes_per_element = 0;  // The optimizer's.
};

struct Step {
  int kernel;
  Ids inputs;   // Tensors.
  Ids outputs;  // Tensors, one for each of the signature's.
  int backward_of = kNone;
  int gradient = kNone;  // Of a forward step: the step that is tied to it.
};

// A tensor that is held to the end.
struct Result {
  int tensor;
  std::optional<DistAttr> pin;
  int gradient_of = kNone;  // The parameter that it ends placed like.
};

// What a kernel is asked to do.
struct KernelCall {
  const Rule* rule;
  Ids inputs;  // Tensors.
  std::vector<Attr> attrs;
  absl::Span<const TensorSpec> output_specs;
  // Of a step's gradient: the step's kernel. Then `output_specs` also decide
  // the results' dtypes, and leave out those that are not needed.
  int gradient_of = kNone;
};

class Program {
 public:
  std::deque<TensorSpec> types;  // Distinct, and replicated.
  std::deque<Kernel> kernels;
  std::vector<Pin> pins;
  std::vector<Tensor> tensors;  // The inputs, then in order of production.
  std::vector<Step> steps;      // The graph's nodes, then the backward pass.
  std::vector<Result> results;
  int input_count = 0;
  int forward_steps = 0;

  const TensorSpec& TypeOf(int tensor) const {
    return types[tensors[tensor].type];
  }
  const Kernel& KernelOf(int step) const { return kernels[steps[step].kernel]; }
  const Pin* PinOf(int tensor) const {
    const bool pinned = tensor != kNone && tensors[tensor].pin != kNone;
    return pinned ? &pins[tensors[tensor].pin] : nullptr;
  }
  // Whether the step is the gradient of the step that it is backward of.
  bool IsTied(int step) const {
    const int forward = steps[step].backward_of;
    return forward != kNone && forward < forward_steps &&
           steps[forward].gradient == step;
  }

  // Returns the new tensor, which has no name.
  int AddInput(const TensorSpec& spec);
  // Adds a step and its results, which have no names. Errors are about the
  // fields of a node.
  absl::Status AddStep(KernelCall call, int backward_of = kNone);

  // Returns false if the name is taken.
  bool Name(int tensor, absl::string_view name);
  // kNone if no tensor has that name.
  int Find(absl::string_view name) const;

  // Such as "matmul('x', 'w')", for errors.
  std::string Describe(absl::string_view op, const Ids& inputs) const;

 private:
  int InternType(ShapeView shape, DType dtype);
  absl::StatusOr<int> InternKernel(KernelCall& call);

  absl::flat_hash_map<std::string, int> tensor_named_;
  absl::flat_hash_map<std::pair<Shape, DType>, int> type_ids_;
  absl::flat_hash_map<std::string, int> kernel_ids_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_PROGRAM_H_
