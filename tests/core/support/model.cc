#include "tests/core/support/model.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/status_macros.h"
#include "core/program/step.h"
#include "gtest/gtest.h"

namespace shardplan {
namespace {

std::vector<std::string> Names(absl::string_view text) {
  std::vector<std::string> names = absl::StrSplit(text, ", ");
  for (std::string& name : names) {
    if (name == "_") name.clear();
  }
  return names;
}

std::string Join(const std::vector<std::string>& names) {
  return absl::StrJoin(names, ", ",
                       [](std::string* out, const std::string& name) {
                         out->append(name.empty() ? "_" : name);
                       });
}

}  // namespace

DistAttr Placed(const std::vector<std::vector<int>>& cuts,
                const std::vector<int>& summed) {
  DistAttr dist_attr;
  for (const std::vector<int>& mesh_dims : cuts) {
    Cuts& dim = dist_attr.cuts.emplace_back();
    for (const int mesh_dim : mesh_dims) dim.push_back(mesh_dim);
  }
  for (const int mesh_dim : summed) {
    dist_attr.partials.Add(mesh_dim, Reduce::kSum);
  }
  return dist_attr;
}

Model& Model::Input(const std::string& name, const Shape& shape, DType dtype) {
  query.graph.inputs.push_back({name, {.shape = shape, .dtype = dtype}});
  query.graph.inputs.back().tensor.dist_attr.cuts.resize(shape.size());
  return *this;
}

Model& Model::Parameter(const std::string& name, const Shape& shape) {
  Input(name, shape).query.graph.inputs.back().parameter = true;
  return *this;
}

Model& Model::At(const DistAttr& dist_attr) {
  query.graph.inputs.back().tensor.dist_attr = dist_attr;
  query.graph.inputs.back().pinned = true;
  return *this;
}

Model& Model::Frozen() {
  query.graph.inputs.back().frozen = true;
  return *this;
}

Model& Model::Node(absl::string_view line, std::vector<Attr> attrs) {
  const std::pair<std::string, std::string> sides = absl::StrSplit(line, " = ");
  const std::vector<std::string> call =
      absl::StrSplit(sides.second, absl::ByAnyChar("()"));
  query.graph.nodes.push_back(
      {call[0], Names(call[1]), Names(sides.first), std::move(attrs)});
  return *this;
}

Model& Model::In(const std::string& scope) {
  query.graph.nodes.back().scope = scope;
  return *this;
}

Model& Model::Output(const std::string& name) {
  query.graph.outputs.push_back({name});
  return *this;
}

Model& Model::Output(const std::string& name, const DistAttr& dist_attr) {
  query.graph.outputs.push_back({name, LooseDistAttr{dist_attr}});
  return *this;
}

Model& Model::Pin(const std::string& name, const DistAttr& dist_attr,
                  MeshDimSet open) {
  query.graph.pins.push_back({name, {dist_attr}, open});
  return *this;
}

Model& Model::TrainOn(const std::string& name) {
  query.training = {.loss = "loss"};
  return Node(absl::StrCat("loss = sum(", name, ")")).Output("loss");
}

Program Model::Check() const {
  static std::optional<RuleBook> latest_rules;
  RuleBook& rules = latest_rules.emplace(BuiltinRules());
  for (const ObligationKind kind : allowed) rules.Allow(kind);
  return MakeStep(query.graph, {query.training, query.fused},
                  {query.training ? query.training->microbatches : 1}, rules,
                  {}, stop)
      .value();
}

absl::StatusOr<Plan> Model::Try() const {
  RuleBook rules(BuiltinRules());
  for (const ObligationKind kind : allowed) rules.Allow(kind);
  for (const CustomRuleText& text : custom_rules) {
    RETURN_IF_ERROR(rules.AddCustomRule(text));
  }
  return PlanGraph(Mesh(), rules, query,
                   {Cluster::Create(Mesh(), cluster).value(), {}, stop});
}

std::vector<std::string> Lines(const Plan& plan, size_t first) {
  std::vector<std::string> lines;
  for (size_t i = first; i < plan.nodes.size(); ++i) {
    const Graph::Node& node = plan.nodes[i].node;
    lines.push_back(absl::StrCat(Join(node.outputs), " = ", node.op, "(",
                                 Join(node.inputs), ")"));
  }
  return lines;
}

}  // namespace shardplan
