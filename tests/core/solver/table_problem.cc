#include "tests/core/solver/table_problem.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "core/solver/table_term.h"
#include "tests/core/solver/order.h"

namespace shardplan::solver {

TableProblem::TableProblem(std::vector<Node> nodes, std::vector<Edge> edges,
                           double usage_limit)
    : nodes_(std::move(nodes)),
      edges_(std::move(edges)),
      variable_of_(nodes_.size()) {
  std::vector<std::pair<int, int>> pairs;
  pairs.reserve(edges_.size());
  for (const Edge& edge : edges_) pairs.emplace_back(edge.first, edge.second);
  for (const int id : NarrowOrder(static_cast<int>(nodes_.size()), pairs)) {
    const Node& node = nodes_[id];
    variable_of_[id] = static_cast<int>(problem_.variables.size());
    problem_.variables.push_back({.costs = node.costs,
                                  .loads = {{node.interval, node.usage}},
                                  .footprints = node.usage});
    problem_.most_cost += MaxAllowed(node.costs);
    problem_.moments = std::max(problem_.moments, node.interval.end);
    identity_.resize(std::max(identity_.size(), node.costs.size()));
  }
  std::iota(identity_.begin(), identity_.end(), 0);
  const auto port = [&](int node, int values) {
    return Port{variable_of_[node],
                absl::MakeConstSpan(identity_).first(values), values};
  };
  for (const Edge& edge : edges_) {
    problem_.most_cost += edge.costs.max_allowed();
    problem_.terms.push_back(std::make_unique<TableTerm>(
        port(edge.first, edge.costs.rows()),
        port(edge.second, edge.costs.columns()), edge.costs));
  }
  problem_.usage_limit = usage_limit;
  problem_.evaluate = [this](const Values& values) {
    return Evaluate(ByNode(values));
  };
}

Values TableProblem::ByNode(const Values& values) const {
  Values by_node;
  by_node.reserve(values.size());
  for (const int variable : variable_of_) by_node.push_back(values[variable]);
  return by_node;
}

Outcome TableProblem::Evaluate(const Values& values) const {
  Outcome outcome;
  std::vector<double>& usage = outcome.usage;
  usage.resize(problem_.moments + 1);
  for (size_t i = 0; i < nodes_.size(); ++i) {
    const Node& node = nodes_[i];
    outcome.cost += node.costs[values[i]];
    if (node.interval.begin >= node.interval.end) continue;
    usage[node.interval.begin] += node.usage[values[i]];
    usage[node.interval.end] -= node.usage[values[i]];
  }
  usage.pop_back();
  std::partial_sum(usage.begin(), usage.end(), usage.begin());
  for (const Edge& edge : edges_) {
    outcome.cost += edge.costs.at(values[edge.first], values[edge.second]);
  }
  return outcome;
}

}  // namespace shardplan::solver
