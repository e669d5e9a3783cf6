#include "core/graph/formulation.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/solver/tables.h"

namespace shardplan {
namespace {

// Of a tensor with more readers than one term takes.
constexpr int kReadersPerSplitTerm = 3;

template <typename T>
const std::vector<T>& Intern(absl::node_hash_set<std::vector<T>>& tables,
                             std::vector<T> table) {
  return *tables.insert(std::move(table)).first;
}

template <typename T>
std::vector<T> Twice(std::vector<T> table, T offset = 0) {
  const size_t size = table.size();
  for (size_t i = 0; i < size; ++i) table.push_back(table[i] + offset);
  return table;
}

}  // namespace

Formulation::Formulation(const PlanningJob& job, const Space& space,
                         Options options)
    : job_(job),
      program_(job.program),
      space_(space),
      options_(options),
      lifetimes_(FindLifetimes(job.program, job.timeline)),
      holdings_(job.program.tensors.size()) {
  if (!options.counts_memory) {
    for (Lifetime& lifetime : lifetimes_) lifetime.lasting_from = kNone;
  }
  AddMenuVariables();
  for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
    sources_.push_back(SourceOf(tensor));
    if (lifetimes_[tensor].lasting_from == kNone) continue;
    drafts_[sources_.back().variable].doubled = true;
  }
  for (const Read& read : job.timeline.reads()) {
    readers_.push_back(ReaderOf(read));
  }
  for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
    AddTensor(tensor);
  }
  Finish();
}

int Formulation::AddVariable(int anchor, const std::vector<double>& costs) {
  drafts_.push_back({anchor, &costs});
  return static_cast<int>(drafts_.size()) - 1;
}

// Each goes just after the forward steps that decide what is best for it.
void Formulation::AddMenuVariables() {
  for (int index = 0; index < std::ssize(program_.steps); ++index) {
    const Step& step = program_.steps[index];
    if (program_.IsTied(index)) {
      step_variables_.push_back(step_variables_[step.backward_of]);
      continue;
    }
    int anchor = index;
    if (step.backward_of != kNone) {
      Ids anchors;
      for (const int input : step.inputs) {
        anchors.push_back(
            drafts_[step_variables_[program_.tensors[input].producer]].anchor);
      }
      // Until a sum is placed, a beam must remember how all its operands are.
      anchor = anchors.size() > TensorTerm::kMaxReaders
                   ? *absl::c_min_element(anchors)
                   : *absl::c_max_element(anchors);
    }
    step_variables_.push_back(
        AddVariable(anchor, space_.OfStep(index).seconds));
  }
  const auto anchor_of = [&](int step) {
    return step == kNone ? 0 : drafts_[step_variables_[step]].anchor;
  };
  for (int input = 0; input < program_.input_count; ++input) {
    const Ids& reads = job_.timeline.ReadsOf(input);
    const int first =
        reads.empty() ? kNone : job_.timeline.reads()[reads[0]].step;
    input_variables_.push_back(
        AddVariable(anchor_of(first), space_.OfInput(input).seconds));
  }
  for (int i = 0; i < std::ssize(program_.results); ++i) {
    const Result& result = program_.results[i];
    result_variables_.push_back(
        result.gradient_of != kNone
            ? input_variables_[result.gradient_of]
            : AddVariable(anchor_of(program_.tensors[result.tensor].producer),
                          space_.OfResult(i).seconds));
  }
}

Formulation::Handle Formulation::SourceOf(int tensor) const {
  const Tensor& produced = program_.tensors[tensor];
  if (produced.producer == kNone) {
    return {input_variables_[tensor], space_.OfInput(tensor).own.outputs[0]};
  }
  return {step_variables_[produced.producer],
          space_.PartOf(produced.producer).outputs[produced.slot]};
}

Formulation::Handle Formulation::ReaderOf(const Read& read) const {
  if (read.step == kNone) {
    return {result_variables_[read.slot],
            space_.OfResult(read.slot).own.outputs[0]};
  }
  return {step_variables_[read.step],
          space_.PartOf(read.step).inputs[read.slot]};
}

solver::Port Formulation::PortOf(Handle handle, int type, bool lasting) {
  const auto count = static_cast<int>(space_.placements().all(type).size());
  if (!drafts_[handle.variable].doubled) {
    return {handle.variable, *handle.labels, count};
  }
  const int offset = lasting ? count : 0;
  return {handle.variable, Intern(label_tables_, Twice(*handle.labels, offset)),
          count + offset};
}

solver::Port Formulation::IdentityPort(int variable, int count) {
  std::vector<int> labels(count);
  absl::c_iota(labels, 0);
  return {variable, Intern(label_tables_, std::move(labels)), count};
}

// A term's variables are distinct, so a second view of one is a new variable
// that must equal it.
solver::Port Formulation::ProxyFor(Handle handle, int type) {
  const solver::Port original = PortOf(handle, type, /*lasting=*/false);
  const int count = original.label_count;
  if (!equalities_.contains(count)) {
    const size_t size = count;
    std::vector<double> entries(size * size, solver::kForbidden);
    for (size_t i = 0; i < size; ++i) entries[i * size + i] = 0;
    equalities_.try_emplace(count, count, count, std::move(entries));
  }
  const solver::Port proxy = IdentityPort(
      AddVariable(drafts_[handle.variable].anchor,
                  Intern(number_tables_, std::vector<double>(count))),
      count);
  term_drafts_.push_back({{original, proxy}, &equalities_.at(count)});
  return proxy;
}

// Charges the tensor's source to the variable that places it.
void Formulation::AddLoad(int tensor, int until) {
  if (!options_.counts_memory || !lifetimes_[tensor].owned) return;
  Draft& draft = drafts_[sources_[tensor].variable];
  std::vector<double> usage;
  for (const int label : *sources_[tensor].labels) {
    usage.push_back(
        space_.placements().StoredBytes(program_.tensors[tensor], label));
  }
  if (draft.doubled) usage = Twice(std::move(usage));
  draft.footprints.resize(usage.size());
  absl::c_transform(usage, draft.footprints, draft.footprints.begin(),
                    std::plus<>());
  draft.loads.push_back({{lifetimes_[tensor].first_moment, until + 1},
                         Intern(number_tables_, std::move(usage))});
}

void Formulation::ChooseHolding(int tensor, const solver::Term::Ports& ports) {
  const Timeline& timeline = job_.timeline;
  const Ids& reads = timeline.ReadsOf(tensor);
  HoldingChoice& choice = holdings_[tensor];
  bool spans_passes = false;
  bool repeats_in_pass = false;
  for (size_t i = 1; i < reads.size(); ++i) {
    const int before = timeline.reads()[reads[i - 1]].moment;
    const int after = timeline.reads()[reads[i]].moment;
    const bool same_pass = timeline.SpanOf(Holding::kPerPass, before) ==
                           timeline.SpanOf(Holding::kPerPass, after);
    spans_passes |= !same_pass;
    repeats_in_pass |= same_pass && before != after;
  }
  if (spans_passes) choice.holdings.push_back(Holding::kPerPass);
  if (repeats_in_pass) choice.holdings.push_back(Holding::kPerStep);
  if (choice.holdings.size() == 1) return;

  int anchor = 0;
  for (const solver::Port& port : ports) {
    anchor = std::max(anchor, drafts_[port.variable].anchor);
  }
  choice.variable = AddVariable(
      anchor,
      Intern(number_tables_, std::vector<double>(choice.holdings.size())));
  const std::vector<double>& bytes =
      space_.placements().bytes(program_.tensors[tensor].type);
  std::vector<double>& footprints = drafts_.back().footprints;
  footprints.resize(choice.holdings.size());
  footprints[0] = *absl::c_min_element(bytes);
}

void Formulation::AddTensor(int tensor) {
  const int type = program_.tensors[tensor].type;
  const Lifetime& lifetime = lifetimes_[tensor];
  const Handle source = sources_[tensor];
  TensorUse use = {.bytes = space_.placements().bytes(type),
                   .source_paid_until = lifetime.sure_until,
                   .owns_source = lifetime.owned,
                   .lasting_from = lifetime.lasting_from};
  solver::Term::Ports ports = {
      PortOf(source, type, lifetime.lasting_from != kNone)};
  absl::flat_hash_map<std::pair<int, Labels>, size_t> reader_at;
  absl::flat_hash_set<int> variables = {source.variable};
  for (const int index : job_.timeline.ReadsOf(tensor)) {
    const Read& read = job_.timeline.reads()[index];
    const Handle handle = readers_[index];
    if (handle.variable == source.variable && handle.labels == source.labels) {
      use.source_paid_until = std::max(use.source_paid_until, read.moment);
      continue;
    }
    const Hold hold = HoldOf(read, program_, job_.timeline, lifetimes_);
    const auto [entry, is_new] = reader_at.try_emplace(
        {handle.variable, handle.labels}, use.readers.size());
    if (is_new) {
      use.readers.emplace_back();
      ports.push_back(variables.insert(handle.variable).second
                          ? PortOf(handle, type, hold.lasting_until != kNone)
                          : ProxyFor(handle, type));
    }
    TensorUse::Reader& reader = use.readers[entry->second];
    if (is_new || reader.moments.back() != read.moment) {
      reader.moments.push_back(read.moment);
    }
    reader.held_until = hold.until;
    reader.lasting_until = hold.lasting_until;
  }
  AddLoad(tensor, use.source_paid_until);
  if (use.readers.empty()) return;
  use.seconds = &space_.Seconds(type);
  if (options_.counts_memory) ChooseHolding(tensor, ports);
  use.holdings = holdings_[tensor].holdings;
  AddTerms(tensor, ports, std::move(use));
}

void Formulation::AddTerms(int tensor, const solver::Term::Ports& ports,
                           TensorUse use) {
  const auto readers = std::exchange(use.readers, {});
  const auto count = static_cast<int>(readers.size());
  int terms = 1;
  if (count > TensorTerm::kMaxReaders) {
    has_split_tensors_ = true;
    terms = static_cast<int>(CeilDivide(count, kReadersPerSplitTerm));
    use.weight = 1.0 / terms;
    for (int i = 1; options_.herds_readers && i < count; ++i) {
      if (ports[i].label_count == use.seconds->rows() &&
          ports[i + 1].label_count == use.seconds->rows()) {
        term_drafts_.push_back({{ports[i], ports[i + 1]}, use.seconds});
      }
    }
    for (const int index : job_.timeline.ReadsOf(tensor)) {
      const int moment = job_.timeline.reads()[index].moment;
      const size_t pass = job_.timeline.SpanOf(Holding::kPerPass, moment);
      if (use.first_reads.size() <= pass) {
        use.first_reads.resize(pass + 1, moment);
      }
    }
  }
  for (int64_t term = 0; term < terms; ++term) {
    TermDraft& draft =
        term_drafts_.emplace_back(TermDraft{{ports[0]}, nullptr, use});
    for (int64_t i = term * count / terms; i < (term + 1) * count / terms;
         ++i) {
      draft.ports.push_back(ports[1 + i]);
      draft.use.readers.push_back(readers[i]);
    }
    if (use.holdings.size() > 1) {
      draft.ports.push_back(IdentityPort(
          holdings_[tensor].variable, static_cast<int>(use.holdings.size())));
    }
    if (count == 1 && !options_.counts_memory) draft.table = use.seconds;
  }
}

void Formulation::Finish() {
  std::vector<int> order(drafts_.size());
  absl::c_iota(order, 0);
  absl::c_stable_sort(order, [&](int a, int b) {
    return drafts_[a].anchor < drafts_[b].anchor;
  });
  position_.resize(order.size());
  for (const int index : order) {
    position_[index] = static_cast<int>(problem_.variables.size());
    Draft& draft = drafts_[index];
    problem_.variables.push_back(
        {draft.doubled ? Intern(number_tables_, Twice(*draft.costs))
                       : *draft.costs,
         draft.loads, Intern(number_tables_, std::move(draft.footprints))});
  }
  for (TermDraft& draft : std::exchange(term_drafts_, {})) {
    for (solver::Port& port : draft.ports) {
      port.variable = position_[port.variable];
    }
    if (draft.table != nullptr) {
      problem_.terms.push_back(std::make_unique<solver::TableTerm>(
          draft.ports[0], draft.ports[1], *draft.table));
    } else {
      problem_.terms.push_back(std::make_unique<TensorTerm>(
          std::move(draft.ports), std::move(draft.use), job_.timeline));
    }
  }
  for (const Draft& draft : drafts_) {
    problem_.most_cost += solver::Dearest(*draft.costs);
  }
  for (const Read& read : job_.timeline.reads()) {
    problem_.most_cost +=
        space_.Seconds(program_.tensors[read.tensor].type).dearest();
  }
  problem_.moments = job_.timeline.moments();
  problem_.evaluate = [this](const solver::Values& values) {
    return Evaluate(values);
  };
}

int Formulation::OptionOf(const solver::Values& values, int variable) const {
  const int value = values[position_[variable]];
  const auto options = static_cast<int>(drafts_[variable].costs->size());
  return value < options ? value : value - options;
}

Layout Formulation::Lay(const solver::Values& values) const {
  Layout layout;
  for (const auto& [variable, labels] : sources_) {
    layout.produced.push_back((*labels)[OptionOf(values, variable)]);
  }
  for (const auto& [variable, labels] : readers_) {
    layout.read.push_back((*labels)[OptionOf(values, variable)]);
  }
  for (const auto& [variable, holdings] : holdings_) {
    layout.holdings.push_back(
        holdings[variable == kNone ? 0 : OptionOf(values, variable)]);
  }
  return layout;
}

solver::Outcome Formulation::Evaluate(const solver::Values& values) const {
  const Layout layout = Lay(values);
  Ledger ledger = Tally(program_, job_.timeline, space_.placements(), layout);
  double seconds = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    seconds += problem_.variables[i].costs[values[i]];
  }
  for (size_t i = 0; i < ledger.accesses.size(); ++i) {
    if (ledger.accesses[i] != Access::kResharded) continue;
    const int tensor = job_.timeline.reads()[i].tensor;
    seconds += space_.Seconds(program_.tensors[tensor].type)
                   .at(layout.produced[tensor], layout.read[i]);
  }
  return {seconds, std::move(ledger.bytes)};
}

Decisions Formulation::Decide(const solver::Values& values) const {
  const auto stored = [&](const Menu& menu, int tensor, int variable) {
    const int label = (*menu.own.outputs[0])[OptionOf(values, variable)];
    return space_.placements().all(program_.tensors[tensor].type)[label];
  };
  Decisions decisions = {.holdings = Lay(values).holdings};
  for (int input = 0; input < program_.input_count; ++input) {
    decisions.inputs.push_back(
        stored(space_.OfInput(input), input, input_variables_[input]));
  }
  for (int step = 0; step < std::ssize(program_.steps); ++step) {
    decisions.strategies.push_back(space_.PartOf(step).strategies[OptionOf(
        values, step_variables_[step])]);
  }
  for (int i = 0; i < std::ssize(program_.results); ++i) {
    decisions.results.push_back(stored(
        space_.OfResult(i), program_.results[i].tensor, result_variables_[i]));
  }
  return decisions;
}

}  // namespace shardplan
