// What a plan divides along one mesh dim.
#ifndef SHARDPLAN_CORE_PLAN_MESH_DIM_USE_H_
#define SHARDPLAN_CORE_PLAN_MESH_DIM_USE_H_

#include <array>
#include <cstdint>

namespace shardplan {

struct MeshDimUse {
  // What the mesh dim cuts of a forward node.
  enum Cut : uint8_t {
    kNothing,
    kFirstDim,  // Of an activation. It is usually the batch,
    kInnerDim,  // and this one usually the sequence.
    kFeatures,  // A weight, or else an activation's last dim.
    kExperts,
    // These three are of attention, which knows what its dims are.
    kBatch,
    kQueries,
    kHeads,
    kCuts,
  };
  // How a parameter is stored that its kernels read whole. The values from 1 to
  // 3 are the levels of ZeRO.
  enum Storage : uint8_t {
    kWhole = 0,
    kSharded = 4,  // In a step of one microbatch, where the levels are alike.
    kStorages,
  };

  // A node without arithmetic counts as a flop for each element.
  std::array<double, kCuts> flops = {};
  // Of the nodes that read a weight but are no matmuls, as norms are.
  std::array<double, kCuts> norm_elements = {};
  std::array<double, kStorages> parameter_elements = {};
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_MESH_DIM_USE_H_
