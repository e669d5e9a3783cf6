#include "core/plan/likeness.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"

namespace shardplan {

Ids LabelsRead(const Assembly& assembly, int tensor) {
  Ids labels;
  for (const int read : assembly.timeline.ReadsOf(tensor)) {
    const int label = assembly.labeling.read[read];
    if (assembly.timeline.reads()[read].node == kNone) continue;
    if (!absl::c_linear_search(labels, label)) labels.push_back(label);
  }
  return labels;
}

Likeness FindLikeness(const Assembly& assembly) {
  const auto& [graph, program, timeline, placements, labeling, ledger, plan,
               mesh] = assembly;
  // By input, then by node. An output's reshard counts with its producer.
  std::vector<std::vector<int>> traits(program.input_count +
                                       program.nodes.size());
  const auto owner = [&, inputs = program.input_count](int tensor) {
    const int producer = assembly.program.tensors[tensor].producer;
    return producer == kNone ? tensor : inputs + producer;
  };
  for (int tensor = 0; tensor < std::ssize(program.tensors); ++tensor) {
    std::vector<int>& own = traits[owner(tensor)];
    own.insert(own.end(),
               {program.tensors[tensor].type, labeling.produced[tensor]});
  }
  for (int node = 0; node < program.forward_nodes; ++node) {
    const int replay = program.nodes[node].replay;
    if (replay == kNone) continue;
    traits[program.input_count + replay] = traits[program.input_count + node];
  }
  for (int i = 0; i < std::ssize(timeline.reads()); ++i) {
    const int tensor = timeline.reads()[i].tensor;
    const int node = timeline.reads()[i].node;
    std::vector<int>& own =
        traits[node == kNone ? owner(tensor) : program.input_count + node];
    own.insert(own.end(), {node == kNone, program.tensors[tensor].type,
                           labeling.produced[tensor], labeling.read[i],
                           static_cast<int>(ledger.accesses[i]),
                           ledger.accesses[i] == Access::kResharded &&
                               labeling.Once(program, tensor)});
  }

  absl::flat_hash_map<std::pair<const Rule*, std::vector<int>>, int> numbers;
  const auto number = [&](const Rule* rule, std::vector<int>& own) {
    return numbers.try_emplace({rule, std::move(own)}, numbers.size())
        .first->second;
  };
  Likeness likeness;
  for (int input = 0; input < program.input_count; ++input) {
    std::vector<int>& own = traits[input];
    own.insert(own.end(), {kNone, plan.inputs[input].parameter,
                           plan.inputs[input].frozen});
    absl::c_copy(LabelsRead(assembly, input), std::back_inserter(own));
    likeness.inputs.push_back(number(nullptr, own));
  }
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    likeness.nodes.push_back(
        number(program.OpOf(node).rule, traits[program.input_count + node]));
  }
  return likeness;
}

}  // namespace shardplan
