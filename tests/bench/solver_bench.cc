// Solves the IOPDDL instance that iopddl.py writes to standard input, and
// prints the answer as a line of JSON.
#include <cstdint>
#include <ctime>
#include <iostream>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status_macros.h"
#include "core/solver/solver.h"
#include "tests/core/solver/table_problem.h"

namespace shardplan::bench {
namespace {

using ::shardplan::solver::TableProblem;

// How the contest writes a choice that is not allowed.
constexpr double kForbiddenFrom = 1e18;
// About half of the minute that an instance may take.
constexpr int64_t kWorkLimit = 30'000'000'000;

template <typename Number>
Number Read() {
  Number number = 0;
  std::cin >> number;
  return number;
}

std::vector<double> ReadTable(int size) {
  std::vector<double> table(size);
  for (double& entry : table) {
    entry = Read<double>();
    if (entry >= kForbiddenFrom) entry = solver::kForbidden;
  }
  return table;
}

absl::Status Run() {
  const int node_count = Read<int>();
  const int edge_count = Read<int>();
  const auto usage_limit = Read<double>();
  std::vector<TableProblem::Node> nodes(node_count);
  for (TableProblem::Node& node : nodes) {
    std::cin >> node.interval.begin >> node.interval.end;
    const int choices = Read<int>();
    node.costs = ReadTable(choices);
    node.usage = ReadTable(choices);
  }
  std::vector<TableProblem::Edge> edges;
  for (int edge = 0; edge < edge_count && std::cin; ++edge) {
    const int first = Read<int>();
    const int second = Read<int>();
    const int rows = static_cast<int>(nodes[first].costs.size());
    const int columns = static_cast<int>(nodes[second].costs.size());
    edges.push_back(
        {first, second, {rows, columns, ReadTable(rows * columns)}});
  }
  if (!std::cin) return absl::InvalidArgumentError("the instance is cut off");

  const std::clock_t start = std::clock();
  TableProblem tables(std::move(nodes), std::move(edges), usage_limit);
  ASSIGN_OR_RETURN(const solver::Result result,
                   solver::Solve(tables.problem(), {.work_limit = kWorkLimit}));
  const auto ticks = static_cast<double>(std::clock() - start);
  if (!result.fits || result.cost == solver::kForbidden) {
    return absl::NotFoundError(absl::StrFormat(
        "found no allowed answer: cost %.0f, bound %.0f, usage %.0f of %.0f",
        result.cost, result.lower_bound, result.peak_usage, usage_limit));
  }
  absl::PrintF(
      R"({"choices": [%s], "cost": %.0f, "lower_bound": %f, "cpu_seconds": %f})"
      "\n",
      absl::StrJoin(tables.ByNode(result.values), ", "), result.cost,
      result.lower_bound, ticks / CLOCKS_PER_SEC);
  return absl::OkStatus();
}

}  // namespace
}  // namespace shardplan::bench

int main() {
  const absl::Status status = shardplan::bench::Run();
  if (status.ok()) return 0;
  std::cerr << "solver_bench: " << status.message() << "\n";
  return 1;
}
