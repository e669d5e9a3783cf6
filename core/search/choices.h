// The variables that place things, and what their values mean.
#ifndef SHARDPLAN_CORE_SEARCH_CHOICES_H_
#define SHARDPLAN_CORE_SEARCH_CHOICES_H_

#include <vector>

#include "core/plan/context.h"
#include "core/plan/ledger.h"
#include "core/search/problem_builder.h"
#include "core/search/space.h"

namespace shardplan {

// There is a variable for each node with its gradient, for each input with its
// gradient, and for each other output. Its options are those of a menu.
class Choices {
 public:
  // Of a tensor. It has a variable only if there are several.
  struct Reuses {
    int variable = kNone;
    absl::InlinedVector<CopyReuse, 3> options = {CopyReuse::kAlways};
  };

  // Borrows all three, and adds the variables to `builder`.
  Choices(const PlanContext& context, const Space& space,
          ProblemBuilder& builder);

  Handle SourceOf(int tensor) const { return sources_[tensor]; }
  Handle ReaderOf(int read) const { return readers_[read]; }
  const Reuses& ReusesOf(int tensor) const { return reuses_[tensor]; }
  // Lets the tensor's copies be made again, if its reads are far enough apart.
  void ChooseReuse(int tensor, int anchor);

  // These two need the problem to have been built.
  Labeling Label(const solver::Values& values) const;
  Decisions Decide(const solver::Values& values) const;

 private:
  void AddNodeVariables();
  int LabelOf(Handle handle, const solver::Values& values) const {
    return (*handle.labels)[builder_.OptionOf(values, handle.variable)];
  }

  const Program& program_;
  const Timeline& timeline_;
  const Space& space_;
  ProblemBuilder& builder_;
  std::vector<int> node_variables_;
  std::vector<Handle> outputs_;
  std::vector<Handle> sources_;  // By tensor.
  std::vector<Handle> readers_;  // By read.
  std::vector<Reuses> reuses_;   // By tensor.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_CHOICES_H_
