#include "core/search/problem_builder.h"

#include <functional>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/solver/table_term.h"

namespace shardplan {

absl::Span<const double> ProblemBuilder::Intern(std::vector<double> table) {
  return *number_tables_.insert(std::move(table)).first;
}

absl::Span<const int> ProblemBuilder::Intern(std::vector<int> table) {
  return *label_tables_.insert(std::move(table)).first;
}

int ProblemBuilder::AddVariable(int anchor, absl::Span<const double> costs) {
  variables_.push_back(
      {anchor, {static_cast<int>(costs.size()), false}, {costs}});
  return static_cast<int>(variables_.size()) - 1;
}

int ProblemBuilder::AddFreeVariable(int anchor, int options,
                                    std::vector<double> footprints) {
  const int variable =
      AddVariable(anchor, Intern(std::vector<double>(options)));
  variables_[variable].footprints = std::move(footprints);
  return variable;
}

std::vector<double> ProblemBuilder::Spread(
    int variable, Values values, double scale,
    absl::Span<const double> table) const {
  const LateIndex index = variables_[variable].values;
  std::vector<double> spread(index.size());
  for (int i = 0; i < index.count(); ++i) {
    if (values != Values::kLate) spread[i] = scale * table[i];
    if (values != Values::kPlain) spread[index.Late(i)] = scale * table[i];
  }
  return spread;
}

void ProblemBuilder::AllowLate(int variable) {
  Draft& draft = variables_[variable];
  if (draft.values.has_bit()) return;
  draft.values = {draft.values.count(), /*has_bit=*/true};
  draft.variable.costs =
      Intern(Spread(variable, Values::kAll, 1, draft.variable.costs));
}

void ProblemBuilder::AddCosts(int variable, Values values, double scale,
                              absl::Span<const double> costs) {
  absl::Span<const double>& own = variables_[variable].variable.costs;
  std::vector<double> sum = Spread(variable, values, scale, costs);
  absl::c_transform(own, sum, sum.begin(), std::plus<>());
  own = Intern(std::move(sum));
}

void ProblemBuilder::AddHinged(int variable, Values values,
                               const solver::Weight& weight,
                               absl::Span<const double> costs) {
  if (weight.slopes.empty()) return;
  variables_[variable].variable.hinged.push_back(
      {&weight, Intern(Spread(variable, values, 1, costs))});
}

void ProblemBuilder::Forbid(int variable, Values values) {
  AddCosts(variable, values, solver::kForbidden,
           std::vector<double>(variables_[variable].values.count(), 1));
}

void ProblemBuilder::AddLoad(int variable, Values values,
                             solver::Interval interval, double scale,
                             absl::Span<const double> bytes) {
  Draft& draft = variables_[variable];
  const absl::Span<const double> usage =
      Intern(Spread(variable, values, scale, bytes));
  draft.variable.loads.push_back({interval, usage});
  // What a replay holds, it holds only briefly.
  if (values == Values::kLate) return;
  draft.footprints.resize(usage.size());
  absl::c_transform(usage, draft.footprints, draft.footprints.begin(),
                    std::plus<>());
}

solver::Port ProblemBuilder::PortOf(Handle handle, LateIndex labels) {
  if (!variables_[handle.variable].values.has_bit()) {
    return {handle.variable, *handle.labels, labels.count()};
  }
  std::vector<int> table = *handle.labels;
  for (const int label : *handle.labels) table.push_back(labels.Late(label));
  return {handle.variable, Intern(std::move(table)), labels.size()};
}

solver::Port ProblemBuilder::PortOf(int variable) {
  const int count = variables_[variable].values.count();
  std::vector<int> labels(count);
  absl::c_iota(labels, 0);
  return {variable, Intern(std::move(labels)), count};
}

solver::Port ProblemBuilder::ProxyFor(Handle handle, LateIndex labels) {
  const solver::Port own = PortOf(handle, labels);
  const int label_count = own.label_count;
  if (!equalities_.contains(label_count)) {
    const size_t size = label_count;
    std::vector<double> entries(size * size, solver::kForbidden);
    for (size_t i = 0; i < size; ++i) entries[i * size + i] = 0;
    equalities_.try_emplace(label_count, label_count, label_count,
                            std::move(entries));
  }
  const solver::Port proxy =
      PortOf(AddFreeVariable(AnchorOf(handle.variable), label_count));
  variables_[proxy.variable].is_proxy = true;
  AddTable(own, proxy, equalities_.at(label_count));
  return proxy;
}

void ProblemBuilder::AddTerm(std::unique_ptr<solver::Term> term) {
  terms_.push_back(std::move(term));
}

void ProblemBuilder::AddTable(solver::Port rows, solver::Port columns,
                              const solver::Matrix& costs, double scale) {
  AddTerm(std::make_unique<solver::TableTerm>(rows, columns, costs, scale));
}

void ProblemBuilder::Build(solver::Problem& problem) {
  std::vector<int> order(variables_.size());
  absl::c_iota(order, 0);
  absl::c_stable_sort(order,
                      [&](int a, int b) { return AnchorOf(a) < AnchorOf(b); });
  positions_.resize(order.size());
  for (const int variable : order) {
    Draft& draft = variables_[variable];
    positions_[variable] = static_cast<int>(problem.variables.size());
    option_counts_.push_back(draft.is_proxy ? 1 : draft.values.count());
    draft.variable.footprints = Intern(std::move(draft.footprints));
    problem.variables.push_back(draft.variable);
  }
  for (const Draft& draft : std::exchange(variables_, {})) {
    problem.most_cost += solver::MaxAllowed(draft.variable.costs);
  }
  for (const auto& term : terms_) term->Renumber(positions_);
  problem.terms = std::move(terms_);
}

}  // namespace shardplan
