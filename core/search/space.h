// The search space of the policy CHEAPEST, which docs/internals/search.md
// states.
#ifndef SHARDPLAN_CORE_SEARCH_SPACE_H_
#define SHARDPLAN_CORE_SEARCH_SPACE_H_

#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "core/base/stop.h"
#include "core/plan/context.h"
#include "core/search/menus.h"
#include "core/solver/matrix.h"

namespace shardplan {

class Space {
 public:
  // Borrows `context`. `entries` counts the size of the tables.
  Space(const PlanContext& context, WorkMeter& entries)
      : context_(context), menus_(context, entries) {}
  Space(const Space&) = delete;
  Space& operator=(const Space&) = delete;

  // Fails if some pin cannot be met, or past a limit.
  absl::Status Build();

  const Placements& placements() const { return menus_.placements(); }
  const Menu& OfInput(int input) const { return *input_menus_[input]; }
  // A gradient or a replay is on its forward node's menu.
  const Menu& OfNode(int node) const { return *node_menus_[node]; }
  const Menu::Part& PartOf(int node) const {
    return context_.program.IsGradient(node) ? OfNode(node).gradient
                                             : OfNode(node).own;
  }
  // A gradient has the options of its input.
  const Menu& OfOutput(int result) const { return *output_menus_[result]; }

  // From label to label, of a tensor that is read. Each reshard is charged
  // `tie_break` more, so that plans have none that gain nothing.
  const solver::Matrix& Seconds(int tensor) const {
    return *seconds_[context_.TariffOf(tensor)];
  }
  double tie_break() const { return tie_break_; }

 private:
  // The kinds of partial that the node's linear operands may be produced as.
  ReduceSet ArrivingKinds(int node);

  absl::StatusOr<const Menu*> MenuOfNode(int index);
  absl::StatusOr<const Menu*> MenuOfOutput(const Output& output);
  absl::Status PriceReshards();

  const PlanContext& context_;
  Menus menus_;
  absl::flat_hash_map<std::pair<Labels, int>, ReduceSet> kinds_;
  std::vector<const Menu*> input_menus_;
  std::vector<const Menu*> node_menus_;
  std::vector<const Menu*> output_menus_;
  std::vector<std::optional<solver::Matrix>> seconds_;  // By tariff.
  double tie_break_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_SPACE_H_
