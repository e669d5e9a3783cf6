// Which forward tensors can have a gradient, and in which dtype.
#ifndef SHARDPLAN_CORE_PROGRAM_FLOWS_H_
#define SHARDPLAN_CORE_PROGRAM_FLOWS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/program/graph.h"
#include "core/program/program.h"

namespace shardplan {

struct Flow {
  bool trained = false;    // It changes with some input that gets a gradient.
  bool is_weight = false;  // Also if it comes of one from another stage.
  int origin = kNone;      // Its producer, or an input's first reader.
  DType gradient_dtype = DType::kFloat32;
};

// By tensor. `program` was made of `graph`, and has no backward pass yet.
absl::StatusOr<std::vector<Flow>> FindFlows(const Graph& graph,
                                            const Training& training,
                                            const Program& program);

// Whether the node passes its results' gradients on to this operand.
bool PassesGradient(const Program& program, const std::vector<Flow>& flows,
                    int node, int slot);

// The optimizer's state and any master copy, for a trained parameter that is
// read in the dtype `read`.
double StateBytesPerElement(const Graph::Input& parameter,
                            const Training& training, DType read);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_FLOWS_H_
