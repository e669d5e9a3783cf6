#ifndef SHARDPLAN_TESTS_CORE_SOLVER_ORDER_H_
#define SHARDPLAN_TESTS_CORE_SOLVER_ORDER_H_

#include <utility>
#include <vector>

namespace shardplan::solver {

// Orders a graph's nodes so that at any point few of the earlier ones still
// have later neighbours. Those are what a beam's states must tell apart.
std::vector<int> NarrowOrder(int nodes,
                             const std::vector<std::pair<int, int>>& edges);

}  // namespace shardplan::solver

#endif  // SHARDPLAN_TESTS_CORE_SOLVER_ORDER_H_
