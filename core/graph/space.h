// The search space of the policy CHEAPEST, which docs/search.md states.
#ifndef SHARDPLAN_CORE_GRAPH_SPACE_H_
#define SHARDPLAN_CORE_GRAPH_SPACE_H_

#include <deque>
#include <vector>

#include "absl/container/node_hash_set.h"
#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/graph/assemble.h"
#include "core/graph/placements.h"
#include "core/solver/matrix.h"

namespace shardplan {

// A placement's label for each option of a menu. Equal tables are one object.
using Labels = const std::vector<int>*;

// The options for one step and its gradient, or for one stored tensor.
struct Menu {
  // One kernel's part in each option. Absent operands have no labels.
  struct Part {
    std::vector<Strategy> strategies;
    std::vector<Labels> inputs;
    std::vector<Labels> outputs;
  };

  std::vector<double> seconds;  // Of both kernels.
  Part own;  // A stored tensor has no strategies, and is the one output.
  Part gradient;
};

class Space {
 public:
  // Borrows `job`. `entries` counts the size of the tables.
  Space(const PlanningJob& job, WorkMeter& entries)
      : job_(job), entries_(entries), placements_(job.program, job.mesh) {}
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;

  // Fails if some pin cannot be met, or past a limit.
  absl::Status Build();

  const Placements& placements() const { return placements_; }
  const Menu& OfInput(int input) const { return *input_menus_[input]; }
  // A tied step is on its forward step's menu.
  const Menu& OfStep(int step) const { return *step_menus_[step]; }
  const Menu::Part& PartOf(int step) const {
    return job_.program.IsTied(step) ? OfStep(step).gradient : OfStep(step).own;
  }
  // A gradient's menu has its parameter's options, in their order.
  const Menu& OfResult(int result) const { return *result_menus_[result]; }

  // From label to label, of a type that is read. Each reshard is charged
  // `tie_break` more, so that plans have none that gain nothing.
  const solver::Matrix& Seconds(int type) const { return *seconds_[type]; }
  double tie_break() const { return tie_break_; }

 private:
  class MenuMaker;

  absl::Status PriceReshards();

  const PlanningJob& job_;
  WorkMeter& entries_;
  Placements placements_;
  absl::node_hash_set<std::vector<int>> labels_;
  std::deque<Menu> menus_;
  std::vector<const Menu*> input_menus_;
  std::vector<const Menu*> step_menus_;
  std::vector<const Menu*> result_menus_;
  std::vector<std::optional<solver::Matrix>> seconds_;
  double tie_break_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_SPACE_H_
