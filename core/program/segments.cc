#include "core/program/segments.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "absl/strings/match.h"

namespace shardplan {
absl::string_view LayerOf(absl::string_view path) {
  absl::string_view layer;
  size_t end = 0;
  for (size_t start = 0;
       (start = path.find_first_of(kDigits, end)) != path.npos;) {
    end = std::min(path.find_first_not_of(kDigits, start), path.size());
    if (end - start > kMostDigits) continue;
    const char before = start == 0 ? '.' : path[start - 1];
    const char after = end == path.size() ? '.' : path[end];
    if (before == '.' && after == '.') return path.substr(0, end);
    if (!layer.empty() || !absl::StrContains("._-/", after)) continue;
    layer = path.substr(0, end);
  }
  return layer;
}

std::vector<Ids> FirstReads(const Program& program) {
  std::vector<Ids> inputs(program.forward_nodes);
  std::vector<bool> seen(program.input_count);
  for (int node = 0; node < program.forward_nodes; ++node) {
    const Ids& operands = program.nodes[node].inputs;
    for (size_t slot = 0; slot < operands.size(); ++slot) {
      const int input = operands[slot];
      if (input == kNone || input >= program.input_count || seen[input] ||
          program.OpOf(node).signature.inputs[slot].shape_only) {
        continue;
      }
      seen[input] = true;
      inputs[node].push_back(input);
    }
    absl::c_sort(inputs[node]);
  }
  return inputs;
}

std::vector<std::optional<absl::string_view>> FindScopes(
    const Graph& graph, const Program& program) {
  const bool given = absl::c_any_of(
      graph.nodes, [](const Graph::Node& node) { return !node.scope.empty(); });
  const std::vector<Ids> first_reads = FirstReads(program);
  std::vector<std::optional<absl::string_view>> scopes(first_reads.size());
  bool parameters_follow = false;
  for (auto node = std::ssize(scopes) - 1; node >= 0; --node) {
    const Ids& inputs = first_reads[node];
    const auto* const parameter = absl::c_find_if(
        inputs, [&](int input) { return graph.inputs[input].parameter; });
    if (given) {
      scopes[node] = graph.nodes[node].scope;
    } else if (parameter != inputs.end()) {
      const absl::string_view name = graph.inputs[*parameter].name;
      scopes[node] = name.substr(0, name.rfind('.'));
      parameters_follow = true;
    } else if (!inputs.empty() && !parameters_follow) {
      scopes[node] = "";
    }
  }
  return scopes;
}

void MarkSegments(const Graph& graph, Program& program) {
  const auto scopes = FindScopes(graph, program);
  absl::string_view layer;
  int segment = kNone;
  for (int node = 0; node < program.forward_nodes; ++node) {
    const absl::string_view own = scopes[node] ? LayerOf(*scopes[node]) : layer;
    if (node == 0 || own != layer) ++segment;
    layer = own;
    const Graph::Node& stated = graph.nodes[node];
    program.nodes[node].segment =
        stated.segment == kNone ? segment : stated.segment;
    program.nodes[node].chunk = stated.chunk;
  }
}

}  // namespace shardplan
