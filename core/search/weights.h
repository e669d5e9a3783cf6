// What each second counts for in the solver's cost, which is a stage's
// amortized time.
//
// With A a phase's kernels and H the reshards beside them, that time has a part
//
//   max(A + eH, H) = A + eH + max(0, (1 - e)H - A)
//
// whose last term is a hinge for the solver. Equal layers share two hinges: one
// for the microbatch that also has the step's own reshards beside it, and one
// for all others.
#ifndef SHARDPLAN_CORE_SEARCH_WEIGHTS_H_
#define SHARDPLAN_CORE_SEARCH_WEIGHTS_H_

#include <vector>

#include "core/plan/context.h"
#include "core/plan/timing.h"
#include "core/solver/problem.h"

namespace shardplan {

class Weights {
 public:
  // Borrows the timeline.
  explicit Weights(const PlanContext& context);

  int hinges() const { return hinges_; }

  const solver::Weight& OfNode(int node) const {
    return At(timeline_.PhaseAt(timeline_.MomentOf(node))).kernels;
  }
  const solver::Weight& OfReshard(const Read& read, bool once) const {
    if (read.beside != kNone) {
      return once ? At(read.beside).beside_once : At(read.beside).beside;
    }
    return once ? once_ : At(timeline_.PhaseAt(read.moment)).kernels;
  }
  // Of the parts that no hinge has.
  double OfEnding(const Lanes& seconds) const {
    return seconds.sends + once_.base * seconds.alone_once;
  }

  // All but the usage.
  solver::Outcome Weigh(const TimeSheet& seconds) const;

 private:
  // Of phases that are alike.
  struct Kind {
    solver::Weight kernels;
    solver::Weight beside;
    solver::Weight beside_once;
  };
  const Kind& At(int phase) const { return kinds_[kind_of_[phase]]; }

  const Timeline& timeline_;
  solver::Weight once_;       // Of what a step does once.
  std::vector<int> kind_of_;  // By phase.
  std::vector<Kind> kinds_;
  int hinges_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_WEIGHTS_H_
