// Charges a problem for each tensor's buffers and reshards.
#ifndef SHARDPLAN_CORE_SEARCH_TENSOR_COSTS_H_
#define SHARDPLAN_CORE_SEARCH_TENSOR_COSTS_H_

#include "core/plan/context.h"
#include "core/search/choices.h"
#include "core/search/problem_builder.h"
#include "core/search/space.h"

namespace shardplan {

struct CostOptions {
  // Whether memory is modelled, so that copies may be made more than once
  // and nodes replayed.
  bool counts_memory = false;
  // A tensor with more readers than a term takes has several terms, which
  // share its cost. That gives a true bound, but tempts each reader to a
  // reshard of its own. This charges readers for differing from the one
  // before, and so gives better plans and no bound.
  bool aligns_readers = false;
};

// Adds a load for each tensor as it is produced, and a TensorTerm for its
// readers. Offers the replays, and adds the kernels' scratch space.
// Returns whether `aligns_readers` makes any difference.
bool AddTensorCosts(const PlanContext& context, const Space& space,
                    const Weights& weights, CostOptions options,
                    Choices& choices, ProblemBuilder& builder);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_TENSOR_COSTS_H_
