// States a search space as a problem for the solver.
#ifndef SHARDPLAN_CORE_SEARCH_FORMULATION_H_
#define SHARDPLAN_CORE_SEARCH_FORMULATION_H_

#include <cstdint>
#include <deque>
#include <map>
#include <tuple>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/container/node_hash_set.h"
#include "core/plan/context.h"
#include "core/plan/ledger.h"
#include "core/search/lifetimes.h"
#include "core/search/space.h"
#include "core/search/tensor_term.h"
#include "core/solver/problem.h"

namespace shardplan {

// There is a variable for each node with its gradient, each input and each
// output, and a term for each tensor.
class Formulation {
 public:
  struct Options {
    // Whether memory is modelled, and copies may be made more than once.
    bool counts_memory = false;
    // A tensor with more readers than a term takes has several terms, which
    // share its cost. That gives a true bound, but tempts each reader to a
    // reshard of its own. This charges readers for differing from the one
    // before, and so gives better plans and no bound.
    bool aligns_readers = false;
  };

  // Borrows `context` and `space`.
  Formulation(const PlanContext& context, const Space& space, Options options);
  Formulation(const Formulation&) = delete;
  Formulation& operator=(const Formulation&) = delete;

  solver::Problem& problem() { return problem_; }
  bool has_split_tensors() const { return has_split_tensors_; }

  Decisions Decide(const solver::Values& values) const;

 private:
  // A variable that chooses from a menu, and its labels for one operand.
  struct Handle {
    int variable;
    Labels labels;
  };
  // A variable before the variables are put in order.
  struct Draft {
    int anchor;  // The forward node that it belongs near.
    const std::vector<double>* costs;
    bool doubled = false;  // Its second half are the lasting values.
    std::vector<double> footprints;
    absl::InlinedVector<solver::Variable::Load, 2> loads;
  };
  struct TermDraft {
    solver::Term::Ports ports;
    const solver::Matrix* table;  // If null, the term is made of `use`.
    TensorUse use;
  };
  struct ReuseChoice {
    int variable = kNone;
    absl::InlinedVector<CopyReuse, 3> reuses = {CopyReuse::kAlways};
  };

  int AddVariable(int anchor, const std::vector<double>& costs);
  void AddMenuVariables();
  Handle SourceOf(int tensor) const;
  Handle ReaderOf(const Read& read) const;
  solver::Port PortOf(Handle handle, int type, bool lasting);
  solver::Port IdentityPort(int variable, int count);
  solver::Port ProxyFor(Handle handle, int type);
  void AddLoad(int tensor, int until);
  void ChooseReuse(int tensor, const solver::Term::Ports& ports);
  void AddTensor(int tensor);
  void AddTerms(int tensor, const solver::Term::Ports& ports, TensorUse use);
  void Finish();

  int OptionOf(const solver::Values& values, int variable) const;
  Labeling Lay(const solver::Values& values) const;
  solver::Outcome Evaluate(const solver::Values& values) const;

  const PlanContext& context_;
  const Program& program_;
  const Space& space_;
  const Options options_;
  std::vector<Lifetime> lifetimes_;
  bool has_split_tensors_ = false;

  std::vector<Draft> drafts_;
  std::vector<TermDraft> term_drafts_;
  std::vector<int> position_;  // Of each draft among the problem's variables.
  std::vector<int> input_variables_;
  std::vector<int> node_variables_;
  std::vector<int> output_variables_;
  std::vector<Handle> sources_;      // By tensor.
  std::vector<Handle> readers_;      // By read.
  std::vector<ReuseChoice> reuses_;  // By tensor.

  absl::node_hash_set<std::vector<int>> label_tables_;
  absl::node_hash_set<std::vector<double>> number_tables_;
  std::map<int, solver::Matrix> equalities_;  // By size.
  solver::Problem problem_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_FORMULATION_H_
