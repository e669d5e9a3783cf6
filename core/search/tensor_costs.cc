#include "core/search/tensor_costs.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/search/lifetimes.h"
#include "core/search/tensor_term.h"

namespace shardplan {
namespace {

// Of a tensor with more readers than one term takes.
constexpr int kReadersPerSplitTerm = 3;

struct TensorCosts {
  // Returns the ports: the source's, then each reader's.
  solver::Term::Ports FindReaders(int tensor, TensorUse& use) {
    const int labels = static_cast<int>(use.bytes.size());
    const Handle source = choices.SourceOf(tensor);
    solver::Term::Ports ports = {
        builder.PortOf(source, {labels, use.lasting_from != kNone})};
    absl::flat_hash_map<Handle, size_t> reader_at;
    absl::flat_hash_set<int> variables = {source.variable};
    for (const int index : timeline.ReadsOf(tensor)) {
      const Read& read = timeline.reads()[index];
      const Handle handle = choices.ReaderOf(index);
      if (handle == source) {
        use.source_paid_until = std::max(use.source_paid_until, read.moment);
        continue;
      }
      const Hold hold = HoldOf(read, program, timeline, lifetimes);
      const auto [entry, is_new] =
          reader_at.try_emplace(handle, use.readers.size());
      if (is_new) {
        use.readers.emplace_back();
        ports.push_back(
            variables.insert(handle.variable).second
                ? builder.PortOf(handle, {labels, hold.lasting_until != kNone})
                : builder.ProxyFor(handle, labels));
      }
      TensorUse::Reader& reader = use.readers[entry->second];
      if (is_new || reader.moments.back() != read.moment) {
        reader.moments.push_back(read.moment);
      }
      reader.held_until = hold.until;
      reader.lasting_until = hold.lasting_until;
    }
    return ports;
  }

  // Charges the tensor's source to the variable that places it.
  void AddLoad(int tensor, int until) {
    const Handle source = choices.SourceOf(tensor);
    std::vector<double> bytes;
    for (const int label : *source.labels) {
      bytes.push_back(
          space.placements().StoredBytes(program.tensors[tensor], label));
    }
    builder.AddLoad(source.variable,
                    {lifetimes[tensor].first_moment, until + 1},
                    std::move(bytes));
  }

  // Makes `use` one of several terms' equal shares.
  void Split(int tensor, const solver::Term::Ports& ports, int terms,
             TensorUse& use) {
    has_split_tensors = true;
    use.weight = 1.0 / terms;
    for (size_t i = 2; options.aligns_readers && i < ports.size(); ++i) {
      if (ports[i - 1].label_count == use.seconds->rows() &&
          ports[i].label_count == use.seconds->rows()) {
        builder.AddTable(ports[i - 1], ports[i], *use.seconds);
      }
    }
    for (const int index : timeline.ReadsOf(tensor)) {
      const int moment = timeline.reads()[index].moment;
      const size_t pass = timeline.SpanOf(CopyReuse::kWithinPass, moment);
      if (use.first_reads.size() <= pass) {
        use.first_reads.resize(pass + 1, moment);
      }
    }
  }

  void AddTerms(int tensor, const solver::Term::Ports& ports, TensorUse use) {
    const auto readers = std::exchange(use.readers, {});
    const int64_t count = std::ssize(readers);
    if (count == 1 && !options.counts_memory) {
      return builder.AddTable(ports[0], ports[1], *use.seconds);
    }
    int terms = 1;
    if (count > TensorTerm::kMaxReaders) {
      terms = static_cast<int>(CeilDivide(count, kReadersPerSplitTerm));
      Split(tensor, ports, terms, use);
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
    TensorUse use = {.bytes = space.placements().bytes(type),
                     .source_paid_until = lifetime.sure_until,
                     .owns_source = lifetime.owned,
                     .lasting_from = lifetime.lasting_from};
    const solver::Term::Ports ports = FindReaders(tensor, use);
    if (options.counts_memory && lifetime.owned) {
      AddLoad(tensor, use.source_paid_until);
    }
    if (use.readers.empty()) return;
    int anchor = 0;
    for (const solver::Port& port : ports) {
      anchor = std::max(anchor, builder.AnchorOf(port.variable));
    }
    if (options.counts_memory) choices.ChooseReuse(tensor, anchor);
    use.seconds = &space.Seconds(type);
    use.reuses = choices.ReusesOf(tensor).options;
    AddTerms(tensor, ports, std::move(use));
  }

  const Program& program;
  const Timeline& timeline;
  const Space& space;
  const CostOptions options;
  Choices& choices;
  ProblemBuilder& builder;
  std::vector<Lifetime> lifetimes = FindLifetimes(program, timeline);
  bool has_split_tensors = false;
};

}  // namespace

bool AddTensorCosts(const PlanContext& context, const Space& space,
                    CostOptions options, Choices& choices,
                    ProblemBuilder& builder) {
  TensorCosts costs = {context.program, context.timeline, space,
                       options,         choices,          builder};
  const auto tensors = static_cast<int>(context.program.tensors.size());
  for (int tensor = 0; tensor < tensors; ++tensor) {
    int& lasting_from = costs.lifetimes[tensor].lasting_from;
    if (!options.counts_memory) lasting_from = kNone;
    if (lasting_from == kNone) continue;
    builder.AllowLasting(choices.SourceOf(tensor).variable);
  }
  for (int tensor = 0; tensor < tensors; ++tensor) costs.Add(tensor);
  return costs.has_split_tensors;
}

}  // namespace shardplan
