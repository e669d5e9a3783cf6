// Plans the stages of one split, so that they agree on how each tensor lies on
// its way between two chunks, and each tied parameter in all of its chunks.
#ifndef SHARDPLAN_CORE_SEARCH_BOUNDARIES_H_
#define SHARDPLAN_CORE_SEARCH_BOUNDARIES_H_

#include <map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/program/stage_graph.h"
#include "core/search/stage_planner.h"

namespace shardplan {

class Boundaries {
 public:
  // Borrows all but `schedule`. The stages were cut from `whole`.
  Boundaries(const Program& whole, const std::vector<StageGraph>& stages,
             StagePlanner& planner, const Schedule& schedule, int64_t budget)
      : whole_(whole),
        stages_(stages),
        planner_(planner),
        schedule_(schedule),
        budget_(budget) {}

  // Plans the stages in turn. Whichever comes first decides, unless
  // `prescribed` has a placement for each tensor of the whole program.
  absl::Status PlanInTurn(const std::vector<DistAttr>& prescribed);

  // Lets each stage that does not fit, or whose amortized time is above its
  // goal, choose freely. Keeps those of its wishes that make the step quicker.
  absl::Status Negotiate(absl::Span<const double> goals);

  // Takes a larger budget. If all the plans fit it, they are made quicker.
  absl::Status Relax(int64_t budget);

  std::vector<Plan> TakePlans() { return std::move(plans_); }

 private:
  using Key = std::pair<int, int>;  // A tensor, and any chunk that receives it.
  using Agreed = std::map<Key, DistAttr>;

  // Calls `visit(key, is_input, index)` for the stage's ends.
  template <typename Visit>
  void ForEachEnd(int stage, Visit visit) const;
  // Adds the placements that it chooses to `agreed`.
  absl::StatusOr<Plan> PlanStage(int stage, Agreed& agreed);
  // Returns whether these changes were for the better.
  absl::StatusOr<bool> Try(const Agreed& changes);
  // How many stages do not fit, and the step's time.
  std::pair<int, double> Rank(const std::vector<const Plan*>& plans) const;

  const Program& whole_;
  const std::vector<StageGraph>& stages_;
  StagePlanner& planner_;
  Schedule schedule_;
  int64_t budget_;
  Agreed agreed_;
  std::vector<Plan> plans_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_BOUNDARIES_H_
