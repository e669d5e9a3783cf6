#include "core/program/timeline.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

// The outputs to reshard before the first node, then after each.
std::vector<Ids> OutputsByTurn(const Program& program) {
  std::vector<int> turn(program.tensors.size());
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    for (const Ids* named :
         {&program.nodes[node].inputs, &program.nodes[node].outputs}) {
      for (const int tensor : *named) {
        if (tensor != kNone) turn[tensor] = node + 1;
      }
    }
  }
  std::vector<Ids> outputs(program.nodes.size() + 1);
  for (int i = 0; i < std::ssize(program.outputs); ++i) {
    outputs[turn[program.outputs[i].tensor]].push_back(i);
  }
  return outputs;
}

}  // namespace

Timeline::Timeline(const Program& program) : reads_of_(program.tensors.size()) {
  const auto add = [&](int tensor, int node, int slot) {
    reads_of_[tensor].push_back(static_cast<int>(reads_.size()));
    reads_.push_back({tensor, moments_, node, slot});
  };
  const std::vector<Ids> outputs = OutputsByTurn(program);
  for (int node = 0; node < std::ssize(outputs); ++node) {
    for (const int output : outputs[node]) {
      add(program.outputs[output].tensor, kNone, output);
      ++moments_;
    }
    if (node == std::ssize(program.nodes)) break;
    const Ids& inputs = program.nodes[node].inputs;
    const Signature& signature = program.OpOf(node).signature;
    for (int slot = 0; slot < std::ssize(inputs); ++slot) {
      if (inputs[slot] == kNone || signature.inputs[slot].shape_only) continue;
      add(inputs[slot], node, slot);
    }
    node_moments_.push_back(moments_++);
  }
  // Inputs take memory even if nothing happens.
  moments_ = std::max(moments_, 1);
  backward_begin_ = program.forward_nodes < std::ssize(program.nodes)
                        ? node_moments_[program.forward_nodes]
                        : moments_;
}

int Timeline::NodeAt(int moment) const {
  return static_cast<int>(absl::c_upper_bound(node_moments_, moment) -
                          node_moments_.begin()) -
         1;
}

int ViewMadeBy(const Program& program, const Read& read) {
  return read.node != kNone && program.OpOf(read.node).signature.is_view
             ? program.nodes[read.node].outputs[0]
             : kNone;
}

}  // namespace shardplan
