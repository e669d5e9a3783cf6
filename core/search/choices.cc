#include "core/search/choices.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "core/search/tensor_term.h"

namespace shardplan {

// Each variable goes just after the forward nodes that decide what is best for
// it.
Choices::Choices(const PlanContext& context, const Space& space,
                 ProblemBuilder& builder)
    : program_(context.program),
      timeline_(context.timeline),
      space_(space),
      builder_(builder),
      reuses_(program_.tensors.size()) {
  AddNodeVariables();
  const auto stored = [&](const Menu& menu, int near_node) {
    const int anchor =
        near_node == kNone ? 0 : builder.AnchorOf(node_variables_[near_node]);
    return Handle{builder.AddVariable(anchor, menu.seconds),
                  menu.own.outputs[0]};
  };
  for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
    const int producer = program_.tensors[tensor].producer;
    const Ids& reads = timeline_.ReadsOf(tensor);
    sources_.push_back(
        producer == kNone
            ? stored(space.OfInput(tensor),
                     reads.empty() ? kNone : timeline_.reads()[reads[0]].node)
            : Handle{node_variables_[producer],
                     space.PartOf(producer)
                         .outputs[program_.tensors[tensor].slot]});
  }
  for (int i = 0; i < std::ssize(program_.outputs); ++i) {
    const Output& output = program_.outputs[i];
    outputs_.push_back(output.gradient_of != kNone
                           ? sources_[output.gradient_of]
                           : stored(space.OfOutput(i),
                                    program_.tensors[output.tensor].producer));
  }
  for (const auto& [tensor, moment, node, slot] : timeline_.reads()) {
    readers_.push_back(node == kNone ? outputs_[slot]
                                     : Handle{node_variables_[node],
                                              space.PartOf(node).inputs[slot]});
  }
}

void Choices::AddNodeVariables() {
  for (int index = 0; index < std::ssize(program_.nodes); ++index) {
    const Node& node = program_.nodes[index];
    if (node.role == Role::kGradient) {
      node_variables_.push_back(node_variables_[node.backward_of]);
      continue;
    }
    int anchor = index;
    if (node.role != Role::kForward) {
      Ids anchors;
      for (const int input : node.inputs) {
        anchors.push_back(builder_.AnchorOf(
            node_variables_[program_.tensors[input].producer]));
      }
      // Until a sum is placed, a beam must remember how all its operands are.
      anchor = anchors.size() > TensorTerm::kMaxReaders
                   ? *absl::c_min_element(anchors)
                   : *absl::c_max_element(anchors);
    }
    node_variables_.push_back(
        builder_.AddVariable(anchor, space_.OfNode(index).seconds));
  }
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
  if (spans_passes) options.push_back(CopyReuse::kWithinPass);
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
  return labeling;
}

Decisions Choices::Decide(const solver::Values& values) const {
  const auto placement = [&](int tensor, Handle handle) {
    return space_.placements().all(
        program_.tensors[tensor].type)[LabelOf(handle, values)];
  };
  Decisions decisions = {.reuses = Label(values).reuses};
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
