// Problems that are plain tables, to test and time the solver on.
#ifndef SHARDPLAN_TESTS_CORE_SOLVER_TABLE_PROBLEM_H_
#define SHARDPLAN_TESTS_CORE_SOLVER_TABLE_PROBLEM_H_

#include <vector>

#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

// A problem whose terms each join two variables.
class TableProblem {
 public:
  struct Node {
    std::vector<double> costs;  // By value.
    std::vector<double> usage;  // By value, during `interval`.
    Interval interval;
  };
  struct Edge {
    int first;   // The node whose values are the rows.
    int second;  // Another node.
    Matrix costs;
  };

  // The problem's variables are the nodes, in an order that suits the solver.
  TableProblem(std::vector<Node> nodes, std::vector<Edge> edges,
               double usage_limit);
  TableProblem(const TableProblem&) = delete;
  TableProblem& operator=(const TableProblem&) = delete;

  Problem& problem() { return problem_; }
  // Turns values by variable into values by node.
  Values ByNode(const Values& values) const;

 private:
  Outcome Evaluate(const Values& values) const;

  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<int> variable_of_;  // By node.
  std::vector<int> identity_;     // Each value is its own label.
  Problem problem_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_TESTS_CORE_SOLVER_TABLE_PROBLEM_H_
