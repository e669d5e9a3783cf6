#include "core/plan/sections.h"

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/folding.h"
#include "core/program/segments.h"

namespace shardplan {
namespace {

constexpr size_t kMostInName = 3;

struct Draft {
  Summary::Section section;
  absl::string_view layer;
  std::vector<absl::string_view> scopes;  // The first few distinct ones.
  std::vector<int> nodes;                 // Backward ones too.
};

void AddIfNew(absl::string_view name, std::vector<absl::string_view>& names) {
  if (name.empty() || names.size() > kMostInName) return;
  if (!absl::c_linear_search(names, name)) names.push_back(name);
}

// The first has no nodes, and may have no inputs either.
std::vector<Draft> FindSections(const Assembly& assembly) {
  const Program& program = assembly.program;
  const Plan& plan = assembly.plan;
  const std::vector<Ids> first_read = FirstReads(program);
  const auto scopes = FindScopes(assembly.graph, program);
  std::vector<Draft> drafts(1);
  std::vector<int> of_input(program.input_count);
  std::vector<int> of_node;
  for (int node = 0; node < program.forward_nodes; ++node) {
    const std::optional<absl::string_view> scope = scopes[node];
    const absl::string_view layer = LayerOf(scope.value_or(""));
    if (node == 0 ||
        program.nodes[node].segment != program.nodes[node - 1].segment) {
      drafts.push_back({{.first_node = node}, layer});
    }
    Draft& draft = drafts.back();
    of_node.push_back(static_cast<int>(drafts.size()) - 1);
    ++draft.section.node_count;
    AddIfNew(scope.value_or(""), draft.scopes);
    for (const int input : first_read[node]) {
      const Graph::Input& given = plan.inputs[input];
      if (given.parameter ||
          (!draft.layer.empty() && LayerOf(given.name) == draft.layer)) {
        of_input[input] = of_node[node];
      }
    }
  }

  for (int node = 0; node < std::ssize(plan.nodes); ++node) {
    if (node >= program.forward_nodes) {
      of_node.push_back(of_node[plan.nodes[node].backward_of]);
    }
    drafts[of_node[node]].nodes.push_back(node);
    drafts[of_node[node]].section.cost +=
        plan.placed[plan.nodes[node].placed].step_cost;
  }
  for (int input = 0; input < program.input_count; ++input) {
    drafts[of_input[input]].section.inputs.push_back(input);
  }
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    const int tensor = program.outputs[i].tensor;
    const int producer = program.tensors[tensor].producer;
    drafts[producer == kNone ? of_input[tensor] : of_node[producer]]
        .section.cost += plan.outputs[i].step_cost;
  }
  return drafts;
}

// What is no layer goes by its first few scopes, or else by its ops.
std::string NameOf(const Draft& draft, const Plan& plan) {
  if (!draft.layer.empty()) return std::string(draft.layer);
  std::vector<absl::string_view> names = draft.scopes;
  for (int i = 0; draft.scopes.empty() && i < draft.section.node_count; ++i) {
    AddIfNew(plan.nodes[draft.nodes[i]].node.op, names);
  }
  if (names.size() > kMostInName) names.back() = "...";
  return absl::StrJoin(names, ", ");
}

std::string FoldedName(const Summary::SectionGroup& group) {
  if (!group.family) return group.sections[0].name;
  std::set<int64_t> numbers;  // A loop may repeat a layer.
  size_t width = kMostDigits;
  for (const Summary::Section& section : group.sections) {
    const std::string digits = section.name.substr(group.family->size());
    numbers.insert(std::stoll(digits));
    width = std::min(width, digits.size());
  }
  const std::string folded = FoldNumbers(
      std::vector(numbers.begin(), numbers.end()), static_cast<int>(width));
  return *group.family + (numbers.size() > 1 ? "{" + folded + "}" : folded);
}

// The largest group of a family of layers.
struct Usual {
  int group = 0;
  size_t size = 1;
  absl::flat_hash_set<int> likenesses;
};

}  // namespace

std::vector<Summary::SectionGroup> GroupSections(const Assembly& assembly,
                                                 const Likeness& likeness) {
  std::vector<Summary::SectionGroup> groups;
  std::vector<std::vector<int>> contents;  // By group: its likenesses.
  std::vector<std::vector<std::vector<int>>> nodes;  // By group and section.
  absl::flat_hash_map<std::pair<std::string, std::vector<int>>, size_t> found;
  for (Draft& draft : FindSections(assembly)) {
    Summary::Section& section = draft.section;
    if (section.inputs.empty() && draft.nodes.empty()) continue;
    section.name = NameOf(draft, assembly.plan);
    std::optional<std::string> family;
    if (!draft.layer.empty()) {
      family =
          section.name.substr(0, draft.layer.find_last_not_of(kDigits) + 1);
    }
    std::vector<int> content;
    content.reserve(section.inputs.size() + draft.nodes.size());
    for (const int input : section.inputs) {
      content.push_back(likeness.inputs[input]);
    }
    for (const int node : draft.nodes) content.push_back(likeness.nodes[node]);
    const auto [entry, is_new] = found.try_emplace(
        {family ? *family + "0" : section.name, content}, groups.size());
    if (is_new) {
      groups.push_back({.family = std::move(family)});
      contents.push_back(std::move(content));
      nodes.emplace_back();
    }
    groups[entry->second].cost += section.cost;
    groups[entry->second].sections.push_back(std::move(section));
    nodes[entry->second].push_back(std::move(draft.nodes));
  }

  absl::flat_hash_map<std::string, Usual> usuals;
  for (int i = 0; i < std::ssize(groups); ++i) {
    groups[i].name = FoldedName(groups[i]);
    if (!groups[i].family) continue;
    Usual& usual = usuals[*groups[i].family];
    if (groups[i].sections.size() <= usual.size) continue;
    usual = {
        i, groups[i].sections.size(), {contents[i].begin(), contents[i].end()}};
  }
  for (int i = 0; i < std::ssize(groups); ++i) {
    if (!groups[i].family) continue;
    const Usual& usual = usuals[*groups[i].family];
    if (usual.size == 1 || usual.group == i) continue;
    groups[i].usual_group = usual.group;
    for (size_t at = 0; at < nodes[i].size(); ++at) {
      Summary::Section& section = groups[i].sections[at];
      absl::c_copy_if(
          section.inputs, std::back_inserter(section.unusual_inputs),
          [&](int input) {
            return !usual.likenesses.contains(likeness.inputs[input]);
          });
      absl::c_copy_if(nodes[i][at], std::back_inserter(section.unusual_nodes),
                      [&](int node) {
                        return !usual.likenesses.contains(likeness.nodes[node]);
                      });
    }
  }
  return groups;
}

}  // namespace shardplan
