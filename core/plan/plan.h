// Where every tensor of a model lies, and what moves. graph.proto explains each
// field.
#ifndef SHARDPLAN_CORE_PLAN_PLAN_H_
#define SHARDPLAN_CORE_PLAN_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/inference/price.h"
#include "core/program/graph.h"

namespace shardplan {

struct Plan {
  struct Node {
    // A backward node's attributes are some of its forward node's, or its own.
    Graph::Node node;
    int strategy;  // Into `strategies`.
    std::optional<int> backward_of;
  };
  struct Output {
    std::string name;
    TensorSpec tensor;
    Reshard reshard;
    std::string gradient_of;
  };

  std::vector<Graph::Input> inputs;  // All pinned.
  std::vector<Node> nodes;
  // Nodes that do the same share one, so repeated layers take little room.
  std::vector<PricedAnswer> strategies;
  std::vector<Output> outputs;
  Cost cost;
  int64_t peak_memory_bytes = 0;
  std::optional<double> lower_bound_seconds;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_PLAN_H_
