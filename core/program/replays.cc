#include "core/program/replays.h"

#include <map>
#include <vector>

namespace shardplan {
namespace {

// By tensor.
struct Needs {
  std::vector<bool> kept;  // It must outlive its segment's forward pass.
  std::vector<bool> late;  // The backward pass may read it.
};

template <typename Visit>
void ForEachValueRead(const Program& program, int node, Visit visit) {
  const Ids& inputs = program.nodes[node].inputs;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (inputs[slot] == kNone) continue;
    if (!program.OpOf(node).signature.inputs[slot].shape_only)
      visit(inputs[slot]);
  }
}

Needs FindNeeds(const Program& program) {
  Needs needs = {std::vector<bool>(program.tensors.size()),
                 std::vector<bool>(program.tensors.size())};
  for (const Output& output : program.outputs) needs.kept[output.tensor] = true;
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    ForEachValueRead(program, node, [&](int tensor) {
      const int producer = program.tensors[tensor].producer;
      if (producer == kNone) return;
      if (node >= program.forward_nodes) needs.late[tensor] = true;
      if (program.nodes[producer].segment != program.nodes[node].segment) {
        needs.kept[tensor] = true;
      }
    });
  }
  return needs;
}

}  // namespace

void AddReplays(bool any_node, Program& program) {
  const auto count = static_cast<int>(program.nodes.size());
  Needs needs = FindNeeds(program);
  std::map<int, std::vector<int>> by_segment;  // The last replay first.
  for (int index = program.forward_nodes - 1; index >= 0; --index) {
    Node node = program.nodes[index];
    const bool is_view = program.OpOf(index).signature.is_view;
    bool kept = node.recompute == Recompute::kNever;
    bool late = false;
    for (const int output : node.outputs) {
      kept |= output != kNone && needs.kept[output];
      late |= output != kNone && needs.late[output];
    }
    if (kept && is_view) {
      ForEachValueRead(program, index,
                       [&](int viewed) { needs.kept[viewed] = true; });
    }
    if (kept || !late ||
        !(any_node || is_view || node.recompute == Recompute::kAlways)) {
      continue;
    }
    ForEachValueRead(program, index,
                     [&](int input) { needs.late[input] = true; });
    program.nodes[index].replay = static_cast<int>(program.nodes.size());
    by_segment[node.segment].push_back(program.nodes[index].replay);
    node.role = Role::kReplay;
    node.backward_of = index;
    node.gradient = kNone;
    program.nodes.push_back(std::move(node));
  }

  std::vector<int> order;
  for (int node = 0; node < count; ++node) {
    if (program.IsGradient(node)) {
      std::vector<int>& replays = by_segment[program.nodes[node].segment];
      order.insert(order.end(), replays.rbegin(), replays.rend());
      replays.clear();
    }
    order.push_back(node);
  }
  program.Rearrange(order);
}

}  // namespace shardplan
