// Where every tensor of a model lies, and what moves. graph.proto explains each
// field.
#ifndef SHARDPLAN_CORE_PLAN_PLAN_H_
#define SHARDPLAN_CORE_PLAN_PLAN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/inference/price.h"
#include "core/plan/summary.h"
#include "core/program/graph.h"
#include "core/program/program.h"

namespace shardplan {

inline Cost Repeated(const Cost& cost, int times) {
  return {times * cost.communication_seconds, times * cost.compute_seconds,
          times * cost.bytes_sent, times * cost.collectives};
}

struct Plan {
  struct Node {
    // A backward node's attributes are some of its forward node's, or its own.
    Graph::Node node;
    int placed;  // Into `placed`.
    Role role;
    int backward_of;  // Or kNone.
    int segment;
    int given_for;  // Or kNone.
  };
  // What nodes of one typed op share if they are placed alike.
  struct Placed {
    PricedAnswer strategy;
    Ties input_ties;
    Ties output_ties;
    double scratch_bytes;
    // These two are for all microbatches, the second with the reshards.
    Cost kernel_cost;
    Cost step_cost;
  };
  struct Output {
    std::string name;
    TensorSpec tensor;
    Reshard reshard;
    std::string gradient_of;
    int after_node;  // Or kNone.
    double optimizer_seconds;
    std::optional<Cost> send;
    // These two are for all microbatches, the second with all that is above.
    Cost sends_cost;
    Cost step_cost;
  };
  struct Pipeline {
    struct Stage {
      int warmup;
      std::vector<std::pair<std::string, std::string>> aliases;
    };
    struct Chunk {
      int stage, first_segment, segment_count;
      double forward_seconds, backward_seconds;
    };
    struct Transfer {
      int from_chunk, to_chunk, output;
      std::string name;
    };
    struct TiedParameter {
      std::string name;
      std::vector<int> chunks;
    };
    int mesh_dim;
    // These two are by stage.
    std::vector<Plan> plans;
    std::vector<Stage> stages;
    std::vector<Chunk> chunks;
    std::vector<Transfer> transfers;
    std::vector<TiedParameter> tied_parameters;
  };
  struct Description {
    std::string model;
    std::string hardware;
    std::vector<std::string> parallelism;
  };

  std::vector<Graph::Input> inputs;  // All pinned.
  std::vector<Node> nodes;
  std::vector<Placed> placed;  // So that repeated layers take little room.
  std::vector<Output> outputs;
  Cost cost;  // Of a step, if nothing is hidden and nobody waits.
  double hidden_seconds = 0;
  double idle_seconds = 0;
  StageTime time;
  int microbatches = 1;
  int64_t peak_memory_bytes = 0;
  std::optional<double> lower_bound_seconds;
  bool gap_missed = false;
  int64_t memory_budget_bytes = 0;
  Summary summary;
  std::optional<Pipeline> pipeline;
  std::optional<Description> description;

  double seconds() const {
    return cost.seconds() - hidden_seconds + idle_seconds;
  }
  Cost InStep(const Reshard& reshard) const {
    return Repeated(reshard.cost, reshard.once ? 1 : microbatches);
  }
  const PricedAnswer& StrategyOf(int node) const {
    return placed[nodes[node].placed].strategy;
  }
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_PLAN_H_
