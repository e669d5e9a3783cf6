// The search space of the policy CHEAPEST, which docs/search.md states.
#ifndef SHARDPLAN_CORE_GRAPH_SPACE_H_
#define SHARDPLAN_CORE_GRAPH_SPACE_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "core/base/stop.h"
#include "core/graph/job.h"
#include "core/graph/menus.h"
#include "core/solver/matrix.h"

namespace shardplan {

class Space {
 public:
  // Borrows `job`. `entries` counts the size of the tables.
  Space(const PlanningJob& job, WorkMeter& entries)
      : job_(job), menus_(job, entries) {}
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;

  // Fails if some pin cannot be met, or past a limit.
  absl::Status Build();

  const Placements& placements() const { return menus_.placements(); }
  const Menu& OfInput(int input) const { return *input_menus_[input]; }
  // A tied step is on its forward step's menu.
  const Menu& OfStep(int step) const { return *step_menus_[step]; }
  const Menu::Part& PartOf(int step) const {
    return job_.program.IsTied(step) ? OfStep(step).gradient : OfStep(step).own;
  }
  // A gradient's menu is its parameter's.
  const Menu& OfResult(int result) const { return *result_menus_[result]; }

  // From label to label, of a type that is read. Each reshard is charged
  // `tie_break` more, so that plans have none that gain nothing.
  const solver::Matrix& Seconds(int type) const { return *seconds_[type]; }
  double tie_break() const { return tie_break_; }

 private:
  // The kinds of partial that the step's linear operands may be produced as.
  ReduceSet ArrivingKinds(int step);

  absl::Status PriceReshards();

  const PlanningJob& job_;
  Menus menus_;
  absl::flat_hash_map<std::pair<Labels, int>, ReduceSet> kinds_;
  std::vector<const Menu*> input_menus_;
  std::vector<const Menu*> step_menus_;
  std::vector<const Menu*> result_menus_;
  std::vector<std::optional<solver::Matrix>> seconds_;
  double tie_break_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_GRAPH_SPACE_H_
