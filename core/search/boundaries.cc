#include "core/search/boundaries.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"

namespace shardplan {
template <typename Visit>
void Boundaries::ForEachEnd(int stage, Visit visit) const {
  const StageGraph& cut = stages_[stage];
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    const auto [tensor, chunk] = cut.outputs[i];
    if (chunk != kNone) visit(Key(tensor, chunk), false, i);
  }
  for (size_t i = 0; i < cut.inputs.size(); ++i) {
    const auto [tensor, chunk] = cut.inputs[i];
    if (cut.graph.inputs[i].tied_stages > 0) visit(Key(tensor, kNone), true, i);
    if (cut.graph.inputs[i].received_by != kNone)
      visit(Key(tensor, chunk), true, i);
  }
}

absl::StatusOr<Plan> Boundaries::PlanStage(int stage, Agreed& agreed) {
  Graph graph = stages_[stage].graph;
  schedule_.stage = stage;
  // Two chunks of one stage may disagree, until both are pinned.
  while (true) {
    ForEachEnd(stage, [&](Key key, bool is_input, size_t i) {
      // No node can be given a gradient that is cut along a dim of size 1.
      const TensorSpec& type = whole_.TypeOf(key.first);
      if (key.second != kNone && ElementCount(type.shape) == 1)
        agreed[key] = type.dist_attr;
      const auto known = agreed.find(key);
      if (known == agreed.end()) return;
      if (is_input) {
        graph.inputs[i].tensor.dist_attr = known->second;
        graph.inputs[i].pinned = true;
      } else {
        graph.outputs[i].pin = {known->second};
      }
    });
    ASSIGN_OR_RETURN(Plan plan, planner_.Run(graph, stages_[stage].options,
                                             schedule_, budget_));
    bool agrees = true;
    ForEachEnd(stage, [&](Key key, bool is_input, size_t i) {
      const DistAttr& own =
          (is_input ? plan.inputs[i].tensor : plan.outputs[i].tensor).dist_attr;
      agrees &= agreed.try_emplace(key, own).first->second == own;
    });
    if (agrees) return plan;
  }
}

absl::Status Boundaries::PlanInTurn(const std::vector<DistAttr>& prescribed) {
  for (int stage = 0; stage < schedule_.stages; ++stage) {
    ForEachEnd(stage, [&](Key key, bool, size_t) {
      if (!prescribed.empty()) agreed_[key] = prescribed[key.first];
    });
    ASSIGN_OR_RETURN(plans_.emplace_back(), PlanStage(stage, agreed_));
  }
  return absl::OkStatus();
}

std::pair<int, double> Boundaries::Rank(
    const std::vector<const Plan*>& plans) const {
  int misfits = 0;
  double most = 0;
  double sum = 0;
  for (const Plan* const plan : plans) {
    misfits += Fits(*plan) ? 0 : 1;
    most = std::max(most, plan->time.Amortized(schedule_));
    sum += plan->time.Amortized(schedule_);
  }
  return {misfits, StepSeconds(schedule_, most, sum)};
}

absl::StatusOr<bool> Boundaries::Try(const Agreed& changes) {
  Agreed agreed = changes;
  agreed.insert(agreed_.begin(), agreed_.end());
  std::map<int, Plan> changed;
  std::vector<const Plan*> before;
  std::vector<const Plan*> after;
  for (int stage = 0; stage < schedule_.stages; ++stage) {
    bool differs = false;
    ForEachEnd(stage, [&](Key key, bool, size_t) {
      differs |= agreed[key] != agreed_[key];
    });
    if (differs) {
      ASSIGN_OR_RETURN(changed[stage], PlanStage(stage, agreed));
    }
    before.push_back(&plans_[stage]);
    after.push_back(differs ? &changed[stage] : before.back());
  }
  if (Rank(after) >= Rank(before)) return false;
  agreed_ = std::move(agreed);
  for (auto& [stage, plan] : changed) plans_[stage] = std::move(plan);
  return true;
}

absl::Status Boundaries::Relax(int64_t budget) {
  budget_ = budget;
  for (Plan& plan : plans_) plan.memory_budget_bytes = budget;
  if (!absl::c_all_of(plans_, Fits)) return absl::OkStatus();
  for (int stage = 0; stage < schedule_.stages; ++stage) {
    ASSIGN_OR_RETURN(Plan plan, PlanStage(stage, agreed_));
    if (Fits(plan)) plans_[stage] = std::move(plan);
  }
  return absl::OkStatus();
}

absl::Status Boundaries::Negotiate(absl::Span<const double> goals) {
  constexpr int64_t kMostWork = 1'500'000'000;
  const int64_t last_work = planner_.solver_work() + kMostWork;
  int tries_left = 16 + schedule_.stages;
  const auto may_try = [&] {
    return tries_left > 0 && planner_.solver_work() < last_work;
  };
  for (bool gained = true; gained;) {
    gained = false;
    for (int stage = 0; stage < schedule_.stages && may_try(); ++stage) {
      const Plan& plan = plans_[stage];
      if (Fits(plan) && plan.time.Amortized(schedule_) <= goals[stage])
        continue;
      Agreed wishes;
      RETURN_IF_ERROR(PlanStage(stage, wishes).status());
      std::erase_if(wishes, [&](const auto& wish) {
        return wish.second == agreed_[wish.first];
      });
      std::vector<Agreed> offers = {wishes};
      for (const auto& wish : wishes) {
        if (wishes.size() > 1) offers.push_back({wish});
      }
      for (size_t i = 0; i < offers.size() && may_try(); ++i, --tries_left) {
        ASSIGN_OR_RETURN(const bool better, Try(offers[i]));
        gained |= better;
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace shardplan
