// Where every tensor of a model lies, and what moves. graph.proto explains each
// field.
#ifndef SHARDPLAN_CORE_PLAN_PLAN_H_
#define SHARDPLAN_CORE_PLAN_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/inference/price.h"
#include "core/plan/summary.h"
#include "core/program/graph.h"
#include "core/program/program.h"

namespace shardplan {

struct Plan {
  struct Node {
    // A backward node's attributes are some of its forward node's, or its own.
    Graph::Node node;
    int placed;  // Into `placed`.
    Role role;
    int backward_of;  // Or kNone.
  };
  // What nodes of one typed op share if they are placed alike.
  struct Placed {
    PricedAnswer strategy;
    Ties input_ties;
    Ties output_ties;
  };
  struct Output {
    std::string name;
    TensorSpec tensor;
    Reshard reshard;
    std::string gradient_of;
    int after_node;  // Or kNone.
  };

  std::vector<Graph::Input> inputs;  // All pinned.
  std::vector<Node> nodes;
  std::vector<Placed> placed;  // So that repeated layers take little room.
  std::vector<Output> outputs;
  Cost cost;
  int64_t peak_memory_bytes = 0;
  std::optional<double> lower_bound_seconds;
  Summary summary;

  const PricedAnswer& StrategyOf(int node) const {
    return placed[nodes[node].placed].strategy;
  }
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_PLAN_H_
