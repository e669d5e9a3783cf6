// Cuts one stage of a pipeline out of a graph.
#ifndef SHARDPLAN_CORE_PROGRAM_STAGE_GRAPH_H_
#define SHARDPLAN_CORE_PROGRAM_STAGE_GRAPH_H_

#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/program/graph.h"
#include "core/program/program.h"
#include "core/program/step.h"

namespace shardplan {

// By chunk: the segment after its last. Chunk k is on stage k modulo their
// number.
using Split = std::vector<int>;

inline int ChunkOf(const Split& split, int segment) {
  return static_cast<int>(absl::c_upper_bound(split, segment) - split.begin());
}

// A stage's chunks as a graph of their own. They share no tensor, so that each
// holds and frees a microbatch's memory by itself.
struct StageGraph {
  // What an input or output stands for.
  struct Origin {
    int tensor;  // Of the whole program.
    int chunk;   // In which it is an input. For an output: to which it is sent.
  };
  Graph graph;
  StepOptions options;
  std::vector<Origin> inputs;
  std::vector<Origin> outputs;
  // Equal for stages that differ only in their names.
  std::string likeness;
};

class StageCutter {
 public:
  // Borrows all three. `program` was made of the other two.
  StageCutter(const Graph& graph, const StepOptions& options,
              const Program& program);

  int segments() const { return static_cast<int>(first_nodes_.size()) - 1; }

  // Other stages' chunks may be empty.
  StageGraph Cut(const Split& split, int stages, int stage) const;

 private:
  class Draft;
  // A forward node's read of a tensor.
  struct Use {
    int segment;
    bool returns_gradient;
  };

  const Graph& graph_;
  const StepOptions& options_;
  const Program& program_;
  std::vector<int> first_nodes_;  // By segment, and one more.
  // These are by tensor.
  std::vector<absl::InlinedVector<Use, 2>> uses_;  // In order.
  std::vector<DType> gradient_dtypes_;             // Where it has a gradient.
  std::vector<int> homes_;  // The segment that produces or first reads it.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_STAGE_GRAPH_H_
