#include "server/codec/plan.h"

#include <string>

#include "server/codec/attrs.h"
#include "server/codec/cost.h"
#include "server/codec/placement.h"

namespace shardplan::server {
namespace {

using Response = v1::PlanGraphResponse;
static_assert(static_cast<int>(Role::kForward) == Response::FORWARD &&
              static_cast<int>(Role::kGiven) == Response::Role_MAX &&
              static_cast<int>(Tie::Kind::kInput) == Response::Tie::INPUT &&
              static_cast<int>(Tie::Kind::kInputGradient) ==
                  Response::Tie::Kind_MAX);

void Copy(const auto& numbers,
          google::protobuf::RepeatedField<int32_t>& field) {
  for (const int number : numbers) field.Add(number);
}

void EncodeGroup(const Summary::SectionGroup& group,
                 v1::PlanSummary::SectionGroup& message) {
  message.set_name(group.name);
  if (group.family) message.set_family(*group.family);
  Encode(group.cost, *message.mutable_cost());
  if (group.usual_group) message.set_usual_group(*group.usual_group);
  for (const Summary::Section& section : group.sections) {
    v1::PlanSummary::Section& encoded = *message.add_sections();
    encoded.set_name(section.name);
    encoded.set_first_node(section.first_node);
    encoded.set_node_count(section.node_count);
    Copy(section.inputs, *encoded.mutable_inputs());
    Encode(section.cost, *encoded.mutable_cost());
    Copy(section.unusual_inputs, *encoded.mutable_unusual_inputs());
    Copy(section.unusual_nodes, *encoded.mutable_unusual_nodes());
  }
}

}  // namespace

void Encode(const Graph::Input& input, v1::Graph::Input& message) {
  message.set_name(input.name);
  Encode(input.tensor, *message.mutable_tensor());
  message.set_parameter(input.parameter);
  message.set_frozen(input.frozen);
}

void Encode(const Graph::Node& node, v1::Graph::Node& message) {
  message.set_op(node.op);
  for (const std::string& name : node.inputs) message.add_inputs(name);
  for (const std::string& name : node.outputs) message.add_outputs(name);
  for (const Attr& attr : node.attrs) {
    auto& fields = *message.mutable_attrs()->mutable_fields();
    Encode(attr.value, fields[std::string(attr.name)]);
  }
  for (const TensorSpec& spec : node.output_specs) {
    Encode(spec, *message.add_output_specs());
  }
}

void Encode(const Plan::Output& output, Response::Output& message) {
  message.set_name(output.name);
  Encode(output.tensor, *message.mutable_tensor());
  Encode(output.reshard, *message.mutable_reshard());
  message.set_gradient_of(output.gradient_of);
}

void Encode(const Ties& ties,
            google::protobuf::RepeatedPtrField<Response::Tie>& messages) {
  for (const auto& [kind, slot] : ties) {
    Response::Tie& message = *messages.Add();
    message.set_kind(static_cast<Response::Tie::Kind>(kind));
    message.set_index(slot);
  }
}

void Encode(const Summary& summary, v1::PlanSummary& message) {
  for (const auto& [kind, op, mesh_dims, cost] : summary.traffic) {
    v1::PlanSummary::Traffic& traffic = *message.add_traffic();
    if (kind) traffic.set_kind(static_cast<v1::Reshard::Step::Kind>(*kind));
    traffic.set_op(op);
    Copy(mesh_dims, *traffic.mutable_mesh_dims());
    Encode(cost, *traffic.mutable_cost());
  }
  v1::PlanSummary::Time& time = *message.mutable_time();
  Encode(summary.time.forward, *time.mutable_forward());
  Encode(summary.time.backward, *time.mutable_backward());
  Encode(summary.time.weights, *time.mutable_weights());
  Encode(summary.time.gradients, *time.mutable_gradients());
  Encode(summary.time.activations, *time.mutable_activations());
  v1::PlanSummary::Memory& memory = *message.mutable_memory();
  memory.set_weights_bytes(summary.memory.weights_bytes);
  memory.set_gradients_bytes(summary.memory.gradients_bytes);
  memory.set_optimizer_state_bytes(summary.memory.optimizer_state_bytes);
  memory.set_activations_bytes(summary.memory.activations_bytes);
  memory.set_copies_bytes(summary.memory.copies_bytes);
  if (summary.memory.node != kNone) memory.set_node(summary.memory.node);
  for (const auto& [names, count, input, read_as] : summary.input_groups) {
    v1::PlanSummary::InputGroup& group = *message.add_input_groups();
    group.set_names(names);
    group.set_count(count);
    group.set_input(input);
    for (const TensorSpec& spec : read_as) Encode(spec, *group.add_read_as());
  }
  for (const Summary::SectionGroup& group : summary.section_groups) {
    EncodeGroup(group, *message.add_section_groups());
  }
}

}  // namespace shardplan::server
