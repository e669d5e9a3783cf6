// Collects a solver's problem in any order, and owns its tables.
#ifndef SHARDPLAN_CORE_SEARCH_PROBLEM_BUILDER_H_
#define SHARDPLAN_CORE_SEARCH_PROBLEM_BUILDER_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/container/node_hash_set.h"
#include "core/search/late_index.h"
#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan {

// A variable that chooses an option, and each option's label for one operand.
struct Handle {
  int variable;
  const std::vector<int>* labels;  // Equal tables are one object.

  bool operator==(const Handle&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Handle& handle) {
    return H::combine(std::move(state), handle.variable, handle.labels);
  }
};

// Variables go by the numbers that it gave them, which are not their positions
// in the problem.
class ProblemBuilder {
 public:
  // The problem's variables are in the order of their anchors. This one borrows
  // `costs`, which is by option.
  int AddVariable(int anchor, absl::Span<const double> costs);
  // One whose options cost nothing. `footprints` may be empty.
  int AddFreeVariable(int anchor, int options,
                      std::vector<double> footprints = {});
  int AnchorOf(int variable) const { return variables_[variable].anchor; }
  // Gives each option a late twin. It comes before any load, hinge or port.
  void AllowLate(int variable);

  // These two add `scale` times a table by option to some of its values.
  enum class Values { kAll, kPlain, kLate };
  void AddCosts(int variable, Values values, double scale,
                absl::Span<const double> costs);
  void AddLoad(int variable, Values values, solver::Interval interval,
               double scale, absl::Span<const double> bytes);
  // Borrows `weight`. This is for a cost that it has at its base weight.
  void AddHinged(int variable, Values values, const solver::Weight& weight,
                 absl::Span<const double> costs);
  void Forbid(int variable, Values values);

  solver::Port PortOf(Handle handle, LateIndex labels);
  // Its labels are the variable's options.
  solver::Port PortOf(int variable);
  // A term's variables are distinct, so a second port on one needs a new
  // variable that must equal its label.
  solver::Port ProxyFor(Handle handle, LateIndex labels);

  void AddTerm(std::unique_ptr<solver::Term> term);
  // Borrows `costs`.
  void AddTable(solver::Port rows, solver::Port columns,
                const solver::Matrix& costs, double scale = 1);

  // Moves the variables and terms to `problem`, which borrows from the builder.
  void Build(solver::Problem& problem);

  // After Build. By position: how many values differ in more than the late bit
  // or a proxy. A value's option is its remainder by that count.
  const std::vector<int>& option_counts() const { return option_counts_; }
  int OptionOf(const solver::Values& values, int variable) const {
    const int position = positions_[variable];
    return values[position] % option_counts_[position];
  }
  bool IsLate(const solver::Values& values, int variable) const {
    const int position = positions_[variable];
    return values[position] >= option_counts_[position];
  }

 private:
  struct Draft {
    int anchor;
    LateIndex values;
    solver::Variable variable;
    std::vector<double> footprints;
    bool is_proxy = false;
  };

  // By value: `scale` times the table where `values` says, and elsewhere 0.
  std::vector<double> Spread(int variable, Values values, double scale,
                             absl::Span<const double> table) const;
  absl::Span<const double> Intern(std::vector<double> table);
  absl::Span<const int> Intern(std::vector<int> table);

  std::vector<Draft> variables_;
  std::vector<std::unique_ptr<solver::Term>> terms_;
  std::vector<int> positions_;  // By variable.
  std::vector<int> option_counts_;
  absl::node_hash_set<std::vector<double>> number_tables_;
  absl::node_hash_set<std::vector<int>> label_tables_;
  std::map<int, solver::Matrix> equalities_;  // By size.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_PROBLEM_BUILDER_H_
