#ifndef SHARDPLAN_CORE_PLAN_RESHARD_MEMO_H_
#define SHARDPLAN_CORE_PLAN_RESHARD_MEMO_H_

#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/base/status_macros.h"
#include "core/plan/context.h"
#include "core/reshard/reshard.h"

namespace shardplan {

// Searches for each distinct reshard of a program once.
class ReshardMemo {
 public:
  // Borrows `context`.
  explicit ReshardMemo(const PlanContext& context) : context_(context) {}

  absl::StatusOr<Reshard> Find(int tensor, const DistAttr& from,
                               const DistAttr& to) {
    std::tuple key = {context_.TariffOf(tensor), from, to};
    if (const auto known = found_.find(key); known != found_.end()) {
      return known->second;
    }
    RETURN_IF_ERROR(context_.CountSearch());
    TensorSpec source = context_.program.TypeOf(tensor);
    source.dist_attr = from;
    ASSIGN_OR_RETURN(Reshard reshard,
                     PlanReshard(context_.mesh, context_.ClusterOf(tensor),
                                 source, to, context_.counted_stop));
    return found_[std::move(key)] = std::move(reshard);
  }

 private:
  const PlanContext& context_;
  absl::flat_hash_map<std::tuple<int, DistAttr, DistAttr>, Reshard> found_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_RESHARD_MEMO_H_
