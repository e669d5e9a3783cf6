// The variables that place things, and what their values mean.
#ifndef SHARDPLAN_CORE_SEARCH_CHOICES_H_
#define SHARDPLAN_CORE_SEARCH_CHOICES_H_

#include <tuple>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "core/plan/context.h"
#include "core/plan/ledger.h"
#include "core/plan/timing.h"
#include "core/search/problem_builder.h"
#include "core/search/space.h"
#include "core/search/weights.h"

namespace shardplan {

// There is a variable for each node with its gradient and its replay, for each
// input with its gradient, and for each other output with the gradient that it
// is given. Its options are those of a menu.
class Choices {
 public:
  // Of a tensor. It has a variable only if there are several.
  struct Reuses {
    int variable = kNone;
    absl::InlinedVector<CopyReuse, 4> options;
  };

  // Borrows all but `weights`, and adds the variables to `builder`, with what
  // their kernels and endings cost.
  Choices(const PlanContext& context, const Space& space,
          const Weights& weights, ProblemBuilder& builder);

  int VariableOf(int node) const { return node_variables_[node]; }
  Handle SourceOf(int tensor) const { return sources_[tensor]; }
  Handle ReaderOf(int read) const { return readers_[read]; }
  const Reuses& ReusesOf(int tensor) const { return reuses_[tensor]; }
  // Lets the tensor's copies be made again, if its reads are far enough apart.
  void ChooseReuse(int tensor, int anchor);

  // These need the problem to have been built.
  Labeling Label(const solver::Values& values) const;
  TimeSheet Clock(const solver::Values& values, const Labeling& labeling,
                  const Ledger& ledger) const;
  Decisions Decide(const solver::Values& values) const;

 private:
  int AddNodeVariable(int index, const Weights& weights);
  Handle Store(const Menu& menu, int near_node);
  Handle OutputHandle(int index);
  Lanes EndingOf(const Read& read, int label) const;
  void AddEnding(const Read& read, const Weights& weights);
  int LabelOf(Handle handle, const solver::Values& values) const {
    return (*handle.labels)[builder_.OptionOf(values, handle.variable)];
  }

  const PlanContext& context_;
  const Program& program_;
  const Timeline& timeline_;
  const Space& space_;
  ProblemBuilder& builder_;
  // By menu and the weights of its two parts.
  absl::node_hash_map<std::tuple<const Menu*, double, double>,
                      std::vector<double>>
      costs_;
  std::vector<int> node_variables_;
  std::vector<Handle> outputs_;
  std::vector<Handle> sources_;  // By tensor.
  std::vector<Handle> readers_;  // By read.
  std::vector<Reuses> reuses_;   // By tensor.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_CHOICES_H_
