// Lists the ways to run each node and to store each tensor.
#ifndef SHARDPLAN_CORE_SEARCH_MENUS_H_
#define SHARDPLAN_CORE_SEARCH_MENUS_H_

#include <cstdint>
#include <deque>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_set.h"
#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/inference/strategy.h"
#include "core/plan/context.h"
#include "core/plan/placements.h"
#include "core/search/cut_orders.h"

namespace shardplan {

// A placement's label for each option of a menu. Equal tables are one object.
using Labels = const std::vector<int>*;

// The options for one node and its gradient, or for one stored tensor.
struct Menu {
  // One kernel's part in each option. Absent operands have no labels.
  struct Part {
    std::vector<Strategy> strategies;
    std::vector<Labels> inputs;
    std::vector<Labels> outputs;
    std::vector<double> seconds;
    std::vector<double> scratch_bytes;
  };
  Part own;  // A stored tensor has no strategies, and is the one output.
  Part gradient;
};

// Makes each distinct menu once, and owns it.
class Menus {
 public:
  // Borrows both. `entries` counts the size of the menus, and of a table from
  // each placement on them to each other.
  Menus(const PlanContext& context, WorkMeter& entries);

  const Placements& placements() const { return placements_; }

  // Every placement that `pin` admits and that adds no partial. It may be null.
  absl::StatusOr<const Menu*> ForStored(int type, const Pin* pin);
  // `kinds` are the partials that the node's operands may arrive as.
  absl::StatusOr<const Menu*> ForNode(int index, ReduceSet kinds);
  // These two have an option for each of those of a stored tensor of type `of`.
  // One is for a tensor that lies like it, and has a dtype of its own.
  const Menu* ForAlike(int type, const Menu& stored, int of);
  // The other is for the node that is given its gradient.
  const Menu* ForGiven(int index, const Menu& stored, int of);

 private:
  using PinKey = std::pair<DistAttr, int>;  // With the open mesh dims.
  // A Part that is being filled.
  struct Draft {
    const TypedOp* op = nullptr;
    Menu::Part part;
    std::vector<std::vector<int>> labels;  // By input, then by output.
  };

  static PinKey KeyOf(const Pin* pin);
  int LabelOf(int type, const DistAttr& dist_attr);
  Labels Intern(std::vector<int> labels);
  absl::Status AddCutsAlong(int mesh_dim, int type, std::vector<int>& labels);

  Answer PlaceOn(const Draft& draft, const Strategy& strategy);
  void Add(const Strategy& strategy, const Answer& answer, Draft& draft);
  Menu::Part Finish(Draft draft);
  absl::StatusOr<const Menu*> MakeForNode(int index, ReduceSet kinds,
                                          bool pinned);

  const PlanContext& context_;
  const Program& program_;
  WorkMeter& entries_;
  const CutOrders orders_;
  const MeshDimSet mesh_dims_;
  const ReduceSet usual_kinds_;
  Placements placements_;
  absl::node_hash_set<std::vector<int>> labels_;
  std::deque<Menu> menus_;
  absl::flat_hash_map<std::pair<int, PinKey>, const Menu*> stored_;
  absl::flat_hash_map<std::pair<int, const Menu*>, const Menu*> alike_;
  // By op, gradient op, kinds to keep and the results' pins.
  absl::flat_hash_map<std::tuple<int, int, uint8_t, std::vector<PinKey>>,
                      const Menu*>
      nodes_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_MENUS_H_
