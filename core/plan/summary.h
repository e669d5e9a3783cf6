// What a plan comes to. summary.proto explains each field.
#ifndef SHARDPLAN_CORE_PLAN_SUMMARY_H_
#define SHARDPLAN_CORE_PLAN_SUMMARY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/cost/cluster.h"
#include "core/placement/tensor_spec.h"
#include "core/plan/mesh_dim_use.h"

namespace shardplan {

struct Summary {
  struct Traffic {
    std::optional<StepKind> kind;
    std::string op;
    MeshDimSet mesh_dims;
    Cost cost;
  };
  struct Time {
    Cost forward, backward, weights, gradients, activations, recomputation,
        optimizer, sends;
  };
  struct Memory {
    int64_t weights_bytes, gradients_bytes, optimizer_state_bytes,
        activations_bytes, copies_bytes, buffers_bytes;
    int node;  // Or kNone.
  };
  struct InputGroup {
    std::string names;
    int count;
    int input;
    std::optional<int> zero_level;
    std::vector<TensorSpec> read_as;
  };
  struct Replays {
    std::string op;
    int count = 0;
    Cost cost;
  };
  struct Section {
    std::string name;
    int first_node = 0;
    int node_count = 0;
    std::vector<int> inputs;
    Cost cost;
    std::vector<int> unusual_inputs;
    std::vector<int> unusual_nodes;
  };
  struct SectionGroup {
    std::string name;
    std::optional<std::string> family;
    std::vector<Section> sections;
    Cost cost;
    std::optional<int> usual_group;
  };

  std::vector<Traffic> traffic;
  Time time;
  Memory memory = {};
  std::vector<InputGroup> input_groups;
  std::vector<SectionGroup> section_groups;
  std::vector<Replays> replays;
  std::vector<Memory> memory_curve;
  std::vector<MeshDimUse> mesh_dim_uses;  // Only for the plan's description.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_SUMMARY_H_
