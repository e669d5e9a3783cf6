#include "core/search/formulation.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/solver/table_term.h"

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

Formulation::Formulation(const PlanContext& context, const Space& space,
                         Options options)
    : context_(context),
      program_(context.program),
      space_(space),
      options_(options),
      lifetimes_(FindLifetimes(context.program, context.timeline)),
      reuses_(context.program.tensors.size()) {
  if (!options.counts_memory) {
    for (Lifetime& lifetime : lifetimes_) lifetime.lasting_from = kNone;
  }
  AddMenuVariables();
  for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
    sources_.push_back(SourceOf(tensor));
    if (lifetimes_[tensor].lasting_from == kNone) continue;
    drafts_[sources_.back().variable].doubled = true;
  }
  for (const Read& read : context.timeline.reads()) {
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

// Each goes just after the forward nodes that decide what is best for it.
void Formulation::AddMenuVariables() {
  for (int index = 0; index < std::ssize(program_.nodes); ++index) {
    const Node& node = program_.nodes[index];
    if (program_.IsGradient(index)) {
      node_variables_.push_back(node_variables_[node.backward_of]);
      continue;
    }
    int anchor = index;
    if (node.backward_of != kNone) {
      Ids anchors;
      for (const int input : node.inputs) {
        anchors.push_back(
            drafts_[node_variables_[program_.tensors[input].producer]].anchor);
      }
      // Until a sum is placed, a beam must remember how all its operands are.
      anchor = anchors.size() > TensorTerm::kMaxReaders
                   ? *absl::c_min_element(anchors)
                   : *absl::c_max_element(anchors);
    }
    node_variables_.push_back(
        AddVariable(anchor, space_.OfNode(index).seconds));
  }
  const auto anchor_of = [&](int node) {
    return node == kNone ? 0 : drafts_[node_variables_[node]].anchor;
  };
  for (int input = 0; input < program_.input_count; ++input) {
    const Ids& reads = context_.timeline.ReadsOf(input);
    const int first =
        reads.empty() ? kNone : context_.timeline.reads()[reads[0]].node;
    input_variables_.push_back(
        AddVariable(anchor_of(first), space_.OfInput(input).seconds));
  }
  for (int i = 0; i < std::ssize(program_.outputs); ++i) {
    const Output& result = program_.outputs[i];
    output_variables_.push_back(
        result.gradient_of != kNone
            ? input_variables_[result.gradient_of]
            : AddVariable(anchor_of(program_.tensors[result.tensor].producer),
                          space_.OfOutput(i).seconds));
  }
}

Formulation::Handle Formulation::SourceOf(int tensor) const {
  const Tensor& produced = program_.tensors[tensor];
  if (produced.producer == kNone) {
    return {input_variables_[tensor], space_.OfInput(tensor).own.outputs[0]};
  }
  return {node_variables_[produced.producer],
          space_.PartOf(produced.producer).outputs[produced.slot]};
}

Formulation::Handle Formulation::ReaderOf(const Read& read) const {
  if (read.node == kNone) {
    return {output_variables_[read.slot],
            space_.OfOutput(read.slot).own.outputs[0]};
  }
  return {node_variables_[read.node],
          space_.PartOf(read.node).inputs[read.slot]};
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

void Formulation::ChooseReuse(int tensor, const solver::Term::Ports& ports) {
  const Timeline& timeline = context_.timeline;
  const Ids& reads = timeline.ReadsOf(tensor);
  ReuseChoice& choice = reuses_[tensor];
  bool spans_passes = false;
  bool repeats_in_pass = false;
  for (size_t i = 1; i < reads.size(); ++i) {
    const int before = timeline.reads()[reads[i - 1]].moment;
    const int after = timeline.reads()[reads[i]].moment;
    const bool same_pass = timeline.SpanOf(CopyReuse::kWithinPass, before) ==
                           timeline.SpanOf(CopyReuse::kWithinPass, after);
    spans_passes |= !same_pass;
    repeats_in_pass |= same_pass && before != after;
  }
  if (spans_passes) choice.reuses.push_back(CopyReuse::kWithinPass);
  if (repeats_in_pass) choice.reuses.push_back(CopyReuse::kNever);
  if (choice.reuses.size() == 1) return;

  int anchor = 0;
  for (const solver::Port& port : ports) {
    anchor = std::max(anchor, drafts_[port.variable].anchor);
  }
  choice.variable = AddVariable(
      anchor,
      Intern(number_tables_, std::vector<double>(choice.reuses.size())));
  const std::vector<double>& bytes =
      space_.placements().bytes(program_.tensors[tensor].type);
  std::vector<double>& footprints = drafts_.back().footprints;
  footprints.resize(choice.reuses.size());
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
  for (const int index : context_.timeline.ReadsOf(tensor)) {
    const Read& read = context_.timeline.reads()[index];
    const Handle handle = readers_[index];
    if (handle.variable == source.variable && handle.labels == source.labels) {
      use.source_paid_until = std::max(use.source_paid_until, read.moment);
      continue;
    }
    const Hold hold = HoldOf(read, program_, context_.timeline, lifetimes_);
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
  if (options_.counts_memory) ChooseReuse(tensor, ports);
  use.reuses = reuses_[tensor].reuses;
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
    for (int i = 1; options_.aligns_readers && i < count; ++i) {
      if (ports[i].label_count == use.seconds->rows() &&
          ports[i + 1].label_count == use.seconds->rows()) {
        term_drafts_.push_back({{ports[i], ports[i + 1]}, use.seconds});
      }
    }
    for (const int index : context_.timeline.ReadsOf(tensor)) {
      const int moment = context_.timeline.reads()[index].moment;
      const size_t pass =
          context_.timeline.SpanOf(CopyReuse::kWithinPass, moment);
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
    if (use.reuses.size() > 1) {
      draft.ports.push_back(IdentityPort(reuses_[tensor].variable,
                                         static_cast<int>(use.reuses.size())));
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
          std::move(draft.ports), std::move(draft.use), context_.timeline));
    }
  }
  for (const Draft& draft : drafts_) {
    problem_.most_cost += solver::MaxAllowed(*draft.costs);
  }
  for (const Read& read : context_.timeline.reads()) {
    problem_.most_cost +=
        space_.Seconds(program_.tensors[read.tensor].type).max_allowed();
  }
  problem_.moments = context_.timeline.moments();
  problem_.evaluate = [this](const solver::Values& values) {
    return Evaluate(values);
  };
}

int Formulation::OptionOf(const solver::Values& values, int variable) const {
  const int value = values[position_[variable]];
  const auto options = static_cast<int>(drafts_[variable].costs->size());
  return value < options ? value : value - options;
}

Labeling Formulation::Lay(const solver::Values& values) const {
  Labeling labeling;
  for (const auto& [variable, labels] : sources_) {
    labeling.produced.push_back((*labels)[OptionOf(values, variable)]);
  }
  for (const auto& [variable, labels] : readers_) {
    labeling.read.push_back((*labels)[OptionOf(values, variable)]);
  }
  for (const auto& [variable, reuses] : reuses_) {
    labeling.reuses.push_back(
        reuses[variable == kNone ? 0 : OptionOf(values, variable)]);
  }
  return labeling;
}

solver::Outcome Formulation::Evaluate(const solver::Values& values) const {
  const Labeling labeling = Lay(values);
  Ledger ledger =
      Tally(program_, context_.timeline, space_.placements(), labeling);
  double seconds = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    seconds += problem_.variables[i].costs[values[i]];
  }
  for (size_t i = 0; i < ledger.accesses.size(); ++i) {
    if (ledger.accesses[i] != Access::kResharded) continue;
    const int tensor = context_.timeline.reads()[i].tensor;
    seconds += space_.Seconds(program_.tensors[tensor].type)
                   .at(labeling.produced[tensor], labeling.read[i]);
  }
  return {seconds, std::move(ledger.bytes)};
}

Decisions Formulation::Decide(const solver::Values& values) const {
  const auto stored = [&](const Menu& menu, int tensor, int variable) {
    const int label = (*menu.own.outputs[0])[OptionOf(values, variable)];
    return space_.placements().all(program_.tensors[tensor].type)[label];
  };
  Decisions decisions = {.reuses = Lay(values).reuses};
  for (int input = 0; input < program_.input_count; ++input) {
    decisions.inputs.push_back(
        stored(space_.OfInput(input), input, input_variables_[input]));
  }
  for (int node = 0; node < std::ssize(program_.nodes); ++node) {
    decisions.strategies.push_back(space_.PartOf(node).strategies[OptionOf(
        values, node_variables_[node])]);
  }
  for (int i = 0; i < std::ssize(program_.outputs); ++i) {
    decisions.outputs.push_back(stored(
        space_.OfOutput(i), program_.outputs[i].tensor, output_variables_[i]));
  }
  return decisions;
}

}  // namespace shardplan
