// Derives the rule of "<op>_grad" from the rule of "<op>".
#ifndef SHARDPLAN_CORE_RULES_GRADIENT_H_
#define SHARDPLAN_CORE_RULES_GRADIENT_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/rules/rule.h"

namespace shardplan {

// Gives the forward inputs that a gradient op does not take, flat and in order.
// `call` is the gradient op's. Only shapes, dtypes and absence count.
using RecoverFunction =
    std::function<absl::StatusOr<TensorSpecs>(const OpCall& call)>;

// A recovered input with the shape and dtype of `argument`.
inline TensorSpec Like(const Argument& argument) {
  return {.shape = Shape(argument.shape.begin(), argument.shape.end()),
          .dtype = argument.dtype,
          .absent = !argument.present};
}

// The operands whose placements propagation follows.
enum class Lead { kAll, kGradients, kForwardOperands };

// Operands are tied to the forward op's by name: an input is a forward input, a
// forward output or "<output>_grad", and an output is "<input>_grad".
struct GradientSpec {
  // Default: the forward inputs, then every output's gradient.
  OperandSpecs inputs;
  // Default: every input's gradient.
  OperandSpecs outputs;
  // Default: the forward op's.
  std::optional<AttrSpecs> attrs;
  // The forward inputs whose values the kernel does not read.
  OperandSpecs shape_only;
  Lead lead = Lead::kAll;
  // The forward op is a view that repeats elements, so its gradient is no view.
  bool sums = false;
  // Default: a missing input has the first output's shape and dtype, or is
  // absent if it is optional.
  RecoverFunction recover;
  // Stands in for the forward signature where that needs attributes that the
  // gradient op lacks. It finds the results in `call.outputs`.
  SignatureFunction forward_signature;
};

// Each gradient is placed like its input and is a partial sum over every cut
// factor that it lacks. The op is linear in the outputs' gradients.
Rule DeriveGradient(const Rule& forward, GradientSpec spec);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_GRADIENT_H_
