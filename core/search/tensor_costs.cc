#include "core/search/tensor_costs.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/search/lifetimes.h"
#include "core/search/tensor_term.h"

namespace shardplan {
namespace {

// Of a tensor with more readers than one term takes.
constexpr int kReadersPerSplitTerm = 3;

using Values = ProblemBuilder::Values;

struct TensorCosts {
  TensorUse::Use UseOf(const Read& read, int until) const {
    const bool accumulates = program.tensors[read.tensor].is_accumulator();
    return {read.moment, until, read.flight,
            &weights.OfReshard(read, accumulates),
            &weights.OfReshard(read, /*once=*/true)};
  }

  // Returns each reader's handle. A node's own gradient needs no port.
  std::vector<Handle> FindReaders(int tensor, TensorUse& use) const {
    std::vector<Handle> handles;
    absl::flat_hash_map<Handle, size_t> reader_at;
    for (const int index : timeline.ReadsOf(tensor)) {
      const Read& read = timeline.reads()[index];
      const bool replayed = IsReplayed(program, read);
      if (replayed && !options.counts_memory) continue;
      const Handle handle = choices.ReaderOf(index);
      if (handle == choices.SourceOf(tensor)) {
        use.paid_until = std::max(use.paid_until, read.moment);
        use.late_paid_until = std::max(use.late_paid_until, read.moment);
        continue;
      }
      const auto [entry, is_new] =
          reader_at.try_emplace(handle, handles.size());
      if (is_new) {
        handles.push_back(handle);
        use.readers.emplace_back();
      }
      auto& [plain, late] = use.readers[entry->second];
      const Hold hold = HoldOf(read, program, lifetimes);
      if (!replayed) plain.push_back(UseOf(read, hold.until));
      late.push_back(UseOf(read, std::max(hold.until, hold.lasting_until)));
    }
    for (auto& [plain, late] : use.readers) {
      if (absl::c_equal(plain, late, [](const auto& a, const auto& b) {
            return a.until == b.until;
          })) {
        late.clear();
      }
    }
    return handles;
  }

  // The source's, then each reader's.
  solver::Term::Ports PortsOf(int tensor, const std::vector<Handle>& readers,
                              const TensorUse& use) {
    const int labels = static_cast<int>(use.bytes.size());
    const Handle source = choices.SourceOf(tensor);
    const bool has_bit =
        use.late_from != kNone || lifetimes[tensor].reborn != kNone;
    solver::Term::Ports ports = {builder.PortOf(source, {labels, has_bit})};
    absl::flat_hash_set<int> variables = {source.variable};
    for (size_t i = 0; i < readers.size(); ++i) {
      const LateIndex index(labels, !use.readers[i].late.empty());
      ports.push_back(variables.insert(readers[i].variable).second
                          ? builder.PortOf(readers[i], index)
                          : builder.ProxyFor(readers[i], index));
    }
    return ports;
  }

  // Charges the tensor's source to the variable that places it.
  void AddLoads(int tensor, const TensorUse& use) {
    const Handle source = choices.SourceOf(tensor);
    std::vector<double> bytes;
    bytes.reserve(source.labels->size());
    for (const int label : *source.labels) {
      bytes.push_back(
          space.placements().StoredBytes(program.tensors[tensor], label));
    }
    const auto add = [&](Values values, Moments held, int count) {
      if (held.first > held.last) return;
      builder.AddLoad(source.variable, values, {held.first, held.last + 1},
                      count, bytes);
    };
    const Lifetime& lifetime = lifetimes[tensor];
    const Values kept =
        lifetime.reborn == kNone ? Values::kAll : Values::kPlain;
    add(Values::kAll, {lifetime.first_moment, lifetime.sure_until}, 1);
    add(kept, {lifetime.sure_until + 1, use.paid_until}, 1);
    if (lifetime.reborn != kNone) {
      add(Values::kLate, {lifetime.reborn, use.late_paid_until}, 1);
    }
    if (!program.tensors[tensor].persistent &&
        timeline.Saves({use.born, use.paid_until})) {
      timeline.ForEachPassInFlight(
          use.born, [&](Moments pass, int count) { add(kept, pass, count); });
    }
  }

  // What a node's kernel holds and hides, and what a replay of it costs.
  void AddKernel(int node) {
    const bool is_replay = program.nodes[node].role == Role::kReplay;
    const Values values = is_replay ? Values::kLate : Values::kAll;
    const Menu::Part& part = space.PartOf(node);
    const int variable = choices.VariableOf(node);
    if (is_replay && !options.counts_memory) return;
    const solver::Weight& weight = weights.OfNode(node);
    if (is_replay)
      builder.AddCosts(variable, values, weight.base, part.seconds);
    builder.AddHinged(variable, values, weight, part.seconds);
    if (!options.counts_memory || *absl::c_max_element(part.scratch_bytes) == 0)
      return;
    const int moment = timeline.MomentOf(node);
    builder.AddLoad(variable, values, {moment, moment + 1}, 1,
                    part.scratch_bytes);
  }

  // Makes `use` one of several terms' equal shares.
  void Split(int tensor, const solver::Term::Ports& ports, int terms,
             TensorUse& use) {
    use.share = 1.0 / terms;
    for (const int index : timeline.ReadsOf(tensor)) {
      const TensorUse::Use read = UseOf(timeline.reads()[index], 0);
      const std::pair both(read.weight, read.once_weight);
      if (!absl::c_linear_search(use.weights, both))
        use.weights.push_back(both);
    }
    const bool once = use.reuses[0] == CopyReuse::kAcrossMicrobatches;
    const double weight =
        (once ? use.weights[0].second : use.weights[0].first)->base;
    for (size_t i = 2; i < ports.size(); ++i) {
      if (ports[i - 1].label_count == use.seconds->rows() &&
          ports[i].label_count == use.seconds->rows()) {
        can_align = true;
        if (options.aligns_readers)
          builder.AddTable(ports[i - 1], ports[i], *use.seconds, weight);
      }
    }
    use.reads_apart = true;
    int previous = kNone;
    for (const int index : timeline.ReadsOf(tensor)) {
      const int moment = timeline.reads()[index].moment;
      use.reads_apart &= std::exchange(previous, moment) != moment;
      const size_t pass = timeline.SpanOf(CopyReuse::kWithinPass, moment);
      if (use.first_reads.size() <= pass) {
        use.first_reads.resize(pass + 1, moment);
      }
    }
  }

  RentShares ShareRent(absl::Span<const TensorUse::Reader> readers, int terms,
                       CopyReuse reuse) const {
    // Other copies are held throughout, or are not shared.
    if (reuse != CopyReuse::kAlways && reuse != CopyReuse::kWithinPass) {
      return {terms, {}};
    }
    std::vector<Moments> holds;
    const int64_t count = std::ssize(readers);
    for (int term = 0; term < terms; ++term) {
      std::map<int, Moments> by_span;
      for (int64_t i = term * count / terms; i < (term + 1) * count / terms;
           ++i) {
        for (const TensorUse::Uses* reads :
             {&readers[i].plain, &readers[i].late}) {
          for (const TensorUse::Use& read : *reads) {
            Moments& hold =
                by_span
                    .try_emplace(timeline.SpanOf(reuse, read.moment),
                                 Moments{read.moment, read.moment})
                    .first->second;
            hold = {std::min(hold.first, read.moment),
                    std::max({hold.last, read.moment, read.until})};
          }
        }
      }
      for (const auto& [span, hold] : by_span) holds.push_back(hold);
    }
    return {terms, holds};
  }

  void AddTerms(int tensor, const solver::Term::Ports& ports, TensorUse use) {
    const auto readers = std::exchange(use.readers, {});
    const int64_t count = std::ssize(readers);
    const TensorUse::Use& first = readers[0].plain[0];
    const solver::Weight& weight =
        use.reuses[0] == CopyReuse::kAcrossMicrobatches ? *first.once_weight
                                                        : *first.weight;
    if (count == 1 && !options.counts_memory && use.reuses.size() == 1 &&
        weight.slopes.empty()) {
      return builder.AddTable(ports[0], ports[1], *use.seconds, weight.base);
    }
    int terms = 1;
    if (count > TensorTerm::kMaxReaders) {
      terms = static_cast<int>(CeilDivide(count, kReadersPerSplitTerm));
      Split(tensor, ports, terms, use);
      auto shares = std::make_shared<std::vector<RentShares>>();
      for (const CopyReuse reuse : use.reuses) {
        shares->push_back(ShareRent(readers, terms, reuse));
      }
      use.rent_shares = std::move(shares);
    }
    for (int term = 0; term < terms; ++term) {
      solver::Term::Ports some = {ports[0]};
      use.readers.clear();
      for (int64_t i = term * count / terms; i < (term + 1) * count / terms;
           ++i) {
        some.push_back(ports[1 + i]);
        use.readers.push_back(readers[i]);
      }
      const int reuse = choices.ReusesOf(tensor).variable;
      if (reuse != kNone) some.push_back(builder.PortOf(reuse));
      builder.AddTerm(
          std::make_unique<TensorTerm>(std::move(some), use, timeline));
    }
  }

  void Add(int tensor) {
    const int type = program.tensors[tensor].type;
    const Lifetime& lifetime = lifetimes[tensor];
    const int producer = program.tensors[tensor].producer;
    TensorUse use = {.bytes = space.placements().bytes(type),
                     .local_seconds = space.tie_break(),
                     .born = timeline.BirthOf(tensor),
                     .paid_until = lifetime.sure_until,
                     .late_paid_until = lifetime.reborn,
                     .owns_source = lifetime.owned,
                     .late_from = lifetime.lasting_from};
    if (lifetime.reborn != kNone && program.MustReplay(producer)) {
      use.late_from = lifetime.reborn;
    }
    const std::vector<Handle> readers = FindReaders(tensor, use);
    if (options.counts_memory && lifetime.owned) AddLoads(tensor, use);
    if (use.late_from != kNone && use.paid_until >= use.late_from) {
      builder.Forbid(choices.SourceOf(tensor).variable, Values::kPlain);
    }
    if (readers.empty()) return;
    const solver::Term::Ports ports = PortsOf(tensor, readers, use);
    int anchor = 0;
    for (const solver::Port& port : ports) {
      anchor = std::max(anchor, builder.AnchorOf(port.variable));
    }
    // Reshards that a phase waits for cost nothing while it waits longer for
    // those beside it, so making a copy only once may then be slower.
    const bool may_be_free =
        LongestReuse(program, tensor) == CopyReuse::kAcrossMicrobatches &&
        absl::c_any_of(timeline.ReadsOf(tensor), [&](int index) {
          const Read& read = timeline.reads()[index];
          return read.beside == kNone &&
                 !weights.OfReshard(read, /*once=*/false).slopes.empty();
        });
    if (options.counts_memory || may_be_free)
      choices.ChooseReuse(tensor, anchor);
    use.seconds = &space.Seconds(tensor);
    use.reuses = choices.ReusesOf(tensor).options;
    AddTerms(tensor, ports, std::move(use));
  }

  const Program& program;
  const Timeline& timeline;
  const Space& space;
  const Weights& weights;
  const CostOptions options;
  Choices& choices;
  ProblemBuilder& builder;
  std::vector<Lifetime> lifetimes = FindLifetimes(program, timeline);
  bool can_align = false;
};

}  // namespace

bool AddTensorCosts(const PlanContext& context, const Space& space,
                    const Weights& weights, CostOptions options,
                    Choices& choices, ProblemBuilder& builder) {
  TensorCosts costs = {context.program, context.timeline, space,  weights,
                       options,         choices,          builder};
  const auto tensors = static_cast<int>(context.program.tensors.size());
  for (int tensor = 0; tensor < tensors; ++tensor) {
    Lifetime& lifetime = costs.lifetimes[tensor];
    if (!options.counts_memory) lifetime.lasting_from = lifetime.reborn = kNone;
    if (lifetime.lasting_from == kNone && lifetime.reborn == kNone) continue;
    builder.AllowLate(choices.SourceOf(tensor).variable);
  }
  for (int node = 0; node < std::ssize(context.program.nodes); ++node) {
    costs.AddKernel(node);
  }
  for (int tensor = 0; tensor < tensors; ++tensor) costs.Add(tensor);
  return costs.can_align;
}

}  // namespace shardplan
