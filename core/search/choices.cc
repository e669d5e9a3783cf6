#include "core/search/choices.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "core/search/tensor_term.h"

namespace shardplan {

// Each variable goes just after the forward nodes that decide what is best for
// it.
Choices::Choices(const PlanContext& context, const Space& space,
                 const Weights& weights, ProblemBuilder& builder)
    : context_(context),
      program_(context.program),
      timeline_(context.timeline),
      space_(space),
      builder_(builder),
      outputs_(program_.outputs.size()) {
  for (int node = 0; node < std::ssize(program_.nodes); ++node) {
    node_variables_.push_back(AddNodeVariable(node, weights));
  }
  for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
    const int producer = program_.tensors[tensor].producer;
    const Ids& reads = timeline_.ReadsOf(tensor);
    sources_.push_back(
        producer == kNone
            ? Store(space.OfInput(tensor),
                    reads.empty() ? kNone : timeline_.reads()[reads[0]].node)
            : Handle{node_variables_[producer],
                     space.PartOf(producer)
                         .outputs[program_.tensors[tensor].slot]});
    reuses_.push_back({.options = {LongestReuse(program_, tensor)}});
  }
  for (const Read& read : timeline_.reads()) {
    readers_.push_back(read.node == kNone
                           ? OutputHandle(read.slot)
                           : Handle{node_variables_[read.node],
                                    space.PartOf(read.node).inputs[read.slot]});
    if (read.node == kNone) AddEnding(read, weights);
  }
}

Handle Choices::Store(const Menu& menu, int near_node) {
  const int anchor =
      near_node == kNone ? 0 : builder_.AnchorOf(node_variables_[near_node]);
  return {builder_.AddVariable(anchor, menu.own.seconds), menu.own.outputs[0]};
}

Handle Choices::OutputHandle(int index) {
  Handle& handle = outputs_[index];
  if (handle.labels != nullptr) return handle;
  const Output& output = program_.outputs[index];
  const Menu& menu = space_.OfOutput(index);
  return handle = output.gradient_of == kNone
                      ? Store(menu, program_.tensors[output.tensor].producer)
                      : Handle{sources_[output.gradient_of].variable,
                               menu.own.outputs[0]};
}

int Choices::AddNodeVariable(int index, const Weights& weights) {
  const Node& node = program_.nodes[index];
  const Menu& menu = space_.OfNode(index);
  if (node.role == Role::kGradient || node.role == Role::kReplay) {
    return node_variables_[node.backward_of];
  }
  const double own = weights.OfNode(index).base;
  if (node.role == Role::kGiven) {
    const int variable = OutputHandle(node.given_for).variable;
    builder_.AddCosts(variable, ProblemBuilder::Values::kAll, own,
                      menu.own.seconds);
    return variable;
  }
  int anchor = index;
  if (node.role != Role::kForward) {
    Ids anchors;
    for (const int input : node.inputs) {
      const int producer = program_.tensors[input].producer;
      anchors.push_back(builder_.AnchorOf(
          node_variables_[producer == kNone ? node.backward_of : producer]));
    }
    // Until a sum is placed, a beam must remember how all its operands are.
    anchor = anchors.size() > TensorTerm::kMaxReaders
                 ? *absl::c_min_element(anchors)
                 : *absl::c_max_element(anchors);
  }
  const double tied =
      node.gradient == kNone ? 0 : weights.OfNode(node.gradient).base;
  std::vector<double>& costs = costs_[{&menu, own, tied}];
  for (size_t i = costs.size(); i < menu.own.seconds.size(); ++i) {
    costs.push_back(
        own * menu.own.seconds[i] +
        (node.gradient == kNone ? 0 : tied * menu.gradient.seconds[i]));
  }
  return builder_.AddVariable(anchor, costs);
}

Lanes Choices::EndingOf(const Read& read, int label) const {
  const Output& output = program_.outputs[read.slot];
  const int type = program_.tensors[read.tensor].type;
  return Ending::Of(context_, output, space_.placements().bytes(type)[label])
      .ToLanes(output);
}

void Choices::AddEnding(const Read& read, const Weights& weights) {
  const Handle handle = outputs_[read.slot];
  std::vector<double> costs;
  costs.reserve(handle.labels->size());
  for (const int label : *handle.labels) {
    costs.push_back(weights.OfEnding(EndingOf(read, label)));
  }
  builder_.AddCosts(handle.variable, ProblemBuilder::Values::kAll, 1, costs);
}

void Choices::ChooseReuse(int tensor, int anchor) {
  const Ids& reads = timeline_.ReadsOf(tensor);
  bool spans_passes = false;
  bool repeats_in_pass = false;
  for (size_t i = 1; i < reads.size(); ++i) {
    const int before = timeline_.reads()[reads[i - 1]].moment;
    const int after = timeline_.reads()[reads[i]].moment;
    const bool same_pass = timeline_.SpanOf(CopyReuse::kWithinPass, before) ==
                           timeline_.SpanOf(CopyReuse::kWithinPass, after);
    spans_passes |= !same_pass;
    repeats_in_pass |= same_pass && before != after;
  }
  auto& [variable, options] = reuses_[tensor];
  if (options[0] < CopyReuse::kAlways) options.push_back(CopyReuse::kAlways);
  if (spans_passes && options[0] < CopyReuse::kWithinPass) {
    options.push_back(CopyReuse::kWithinPass);
  }
  if (repeats_in_pass) options.push_back(CopyReuse::kNever);
  if (options.size() == 1) return;
  std::vector<double> footprints(options.size());
  footprints[0] = *absl::c_min_element(
      space_.placements().bytes(program_.tensors[tensor].type));
  variable = builder_.AddFreeVariable(anchor, static_cast<int>(options.size()),
                                      std::move(footprints));
}

Labeling Choices::Label(const solver::Values& values) const {
  Labeling labeling;
  for (const Handle source : sources_) {
    labeling.produced.push_back(LabelOf(source, values));
  }
  for (const Handle reader : readers_) {
    labeling.read.push_back(LabelOf(reader, values));
  }
  for (const auto& [variable, options] : reuses_) {
    labeling.reuses.push_back(
        options[variable == kNone ? 0 : builder_.OptionOf(values, variable)]);
  }
  labeling.replayed.resize(program_.forward_nodes);
  labeling.scratch.resize(program_.nodes.size());
  for (int node = 0; node < std::ssize(program_.nodes); ++node) {
    const int variable = node_variables_[node];
    labeling.scratch[node] =
        space_.PartOf(node).scratch_bytes[builder_.OptionOf(values, variable)];
    if (node >= program_.forward_nodes) continue;
    labeling.replayed[node] = builder_.IsLate(values, variable);
  }
  SettleReplays(program_, timeline_, labeling);
  return labeling;
}

TimeSheet Choices::Clock(const solver::Values& values, const Labeling& labeling,
                         const Ledger& ledger) const {
  TimeSheet sheet(timeline_);
  for (int node = 0; node < std::ssize(program_.nodes); ++node) {
    if (!labeling.Runs(program_.nodes[node])) continue;
    sheet.OfNode(node) +=
        space_.PartOf(node)
            .seconds[builder_.OptionOf(values, node_variables_[node])];
  }
  for (size_t i = 0; i < ledger.accesses.size(); ++i) {
    const Read& read = timeline_.reads()[i];
    if (read.node == kNone)
      sheet.At(read.moment) += EndingOf(read, labeling.read[i]);
    if (ledger.accesses[i] != Access::kResharded) continue;
    sheet.OfReshard(read, labeling.Once(program_, read.tensor)) +=
        space_.Seconds(read.tensor)
            .at(labeling.produced[read.tensor], labeling.read[i]);
  }
  return sheet;
}

Decisions Choices::Decide(const solver::Values& values) const {
  const auto placement = [&](int tensor, Handle handle) {
    return space_.placements().all(
        program_.tensors[tensor].type)[LabelOf(handle, values)];
  };
  Labeling labeling = Label(values);
  Decisions decisions = {.reuses = std::move(labeling.reuses),
                         .replayed = std::move(labeling.replayed)};
  for (int input = 0; input < program_.input_count; ++input) {
    decisions.inputs.push_back(placement(input, sources_[input]));
  }
  for (int node = 0; node < std::ssize(program_.nodes); ++node) {
    const int option = builder_.OptionOf(values, node_variables_[node]);
    decisions.strategies.push_back(space_.PartOf(node).strategies[option]);
  }
  for (size_t i = 0; i < outputs_.size(); ++i) {
    decisions.outputs.push_back(
        placement(program_.outputs[i].tensor, outputs_[i]));
  }
  return decisions;
}

}  // namespace shardplan
