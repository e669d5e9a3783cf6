#include "core/program/accumulation.h"

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"
#include "core/program/backward.h"

namespace shardplan {
absl::Status AddAccumulators(RuleBook& rules, Program& program) {
  ASSIGN_OR_RETURN(const Rule* const rule, rules.Find(kSumOp));
  std::vector<Ids> followers(program.nodes.size());
  absl::flat_hash_map<int, int> accumulating;  // By the op of a plain sum.
  for (Output& output : program.outputs) {
    if (output.gradient_of == kNone ||
        program.tensors[output.gradient_of].kind != TensorKind::kWeight) {
      continue;
    }
    const int gradient = output.tensor;
    const int producer = program.tensors[gradient].producer;
    followers[producer].push_back(static_cast<int>(program.nodes.size()));
    RETURN_IF_ERROR(program.AddNode({rule, {gradient}}, Role::kAccumulate,
                                    program.nodes[producer].backward_of));
    Node& node = program.nodes.back();
    node.segment = program.nodes[producer].segment;
    node.chunk = program.nodes[producer].chunk;
    const auto [entry, is_new] =
        accumulating.try_emplace(node.op, program.ops.size());
    if (is_new) {
      // It reads its result before it writes it.
      program.ops.push_back(program.ops[node.op]);
      program.ops.back().signature.outputs[0].passes = 2;
    }
    node.op = entry->second;

    output.tensor = node.outputs[0];
    program.tensors[output.tensor].kind = TensorKind::kGradient;
    program.tensors[output.tensor].persistent = true;
    program.NameUniquely(output.tensor,
                         program.tensors[gradient].name + ".sum");
  }
  std::vector<int> order;
  for (int node = 0; node < std::ssize(followers); ++node) {
    order.push_back(node);
    order.insert(order.end(), followers[node].begin(), followers[node].end());
  }
  program.Rearrange(order);
  return absl::OkStatus();
}

}  // namespace shardplan
