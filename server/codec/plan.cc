#include "server/codec/plan.h"

#include <string>

#include "server/codec/attrs.h"
#include "server/codec/cost.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using Response = v1::PlanGraphResponse;
static_assert(static_cast<int>(Role::kForward) == Response::FORWARD &&
              static_cast<int>(Role::kGiven) == Response::Role_MAX &&
              static_cast<int>(Tie::Kind::kInput) == Response::Tie::INPUT &&
              static_cast<int>(Tie::Kind::kInputGradient) ==
                  Response::Tie::Kind_MAX);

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
  message.set_needs_gradient(input.needs_gradient);
}

void Encode(const Graph::Node& node, v1::Graph::Node& message) {
  message.set_op(node.op);
  message.set_recompute(
      static_cast<v1::Graph::Node::Recompute>(node.recompute));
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
  if (output.send) Encode(*output.send, *message.mutable_send());
}

void EncodeTotals(const Plan& plan, Response& message) {
  v1::Cost& cost = *message.mutable_cost();
  Encode(plan.cost, cost);
  cost.set_seconds(plan.seconds());
  cost.set_hidden_seconds(plan.hidden_seconds);
  cost.set_idle_seconds(plan.idle_seconds);
  message.set_peak_memory_bytes(plan.peak_memory_bytes);
  if (plan.lower_bound_seconds)
    message.set_lower_bound_seconds(*plan.lower_bound_seconds);
  message.set_gap_missed(plan.gap_missed);
  message.set_memory_budget_bytes(plan.memory_budget_bytes);
  if (plan.microbatches > 1) message.set_microbatches(plan.microbatches);
  if (!plan.description) return;
  Response::Description& description = *message.mutable_description();
  description.set_model(plan.description->model);
  description.set_hardware(plan.description->hardware);
  for (const std::string& sentence : plan.description->parallelism) {
    description.add_parallelism(sentence);
  }
}

void Encode(const Plan::Pipeline::Stage& stage,
            Response::Pipeline::Stage& message) {
  message.set_warmup(stage.warmup);
  for (const auto& [name, of] : stage.aliases) {
    Response::Pipeline::Stage::Alias& alias = *message.add_aliases();
    alias.set_name(name);
    alias.set_of(of);
  }
}

void Encode(const Plan::Pipeline::Chunk& chunk,
            Response::Pipeline::Chunk& message) {
  message.set_stage(chunk.stage);
  message.set_first_segment(chunk.first_segment);
  message.set_segment_count(chunk.segment_count);
  message.set_forward_seconds(chunk.forward_seconds);
  message.set_backward_seconds(chunk.backward_seconds);
}

void Encode(const Plan::Pipeline& pipeline, Response::Pipeline& message) {
  message.set_mesh_dim(pipeline.mesh_dim);
  for (const Plan::Pipeline::Chunk& chunk : pipeline.chunks) {
    Encode(chunk, *message.add_chunks());
  }
  for (const auto& [from_chunk, to_chunk, output, name] : pipeline.transfers) {
    Response::Pipeline::Transfer& encoded = *message.add_transfers();
    encoded.set_from_chunk(from_chunk);
    encoded.set_to_chunk(to_chunk);
    encoded.set_output(output);
    encoded.set_name(name);
  }
  for (const auto& [name, chunks] : pipeline.tied_parameters) {
    Response::Pipeline::TiedParameter& encoded = *message.add_tied_parameters();
    encoded.set_name(name);
    Copy(chunks, *encoded.mutable_chunks());
  }
}

void Encode(const Ties& ties,
            google::protobuf::RepeatedPtrField<Response::Tie>& messages) {
  for (const auto& [kind, slot] : ties) {
    Response::Tie& message = *messages.Add();
    message.set_kind(static_cast<Response::Tie::Kind>(kind));
    message.set_index(slot);
  }
}

void Encode(const Summary::Time& time, v1::PlanSummary::Time& message) {
  Encode(time.forward, *message.mutable_forward());
  Encode(time.backward, *message.mutable_backward());
  Encode(time.weights, *message.mutable_weights());
  Encode(time.gradients, *message.mutable_gradients());
  Encode(time.activations, *message.mutable_activations());
  Encode(time.recomputation, *message.mutable_recomputation());
  Encode(time.optimizer, *message.mutable_optimizer());
  Encode(time.sends, *message.mutable_sends());
}

void Encode(const Summary::Memory& memory, v1::PlanSummary::Memory& message) {
  message.set_weights_bytes(memory.weights_bytes);
  message.set_gradients_bytes(memory.gradients_bytes);
  message.set_optimizer_state_bytes(memory.optimizer_state_bytes);
  message.set_activations_bytes(memory.activations_bytes);
  message.set_copies_bytes(memory.copies_bytes);
  message.set_buffers_bytes(memory.buffers_bytes);
  if (memory.node != kNone) message.set_node(memory.node);
}

void Encode(const Summary& summary, v1::PlanSummary& message) {
  for (const auto& [kind, op, mesh_dims, cost] : summary.traffic) {
    v1::PlanSummary::Traffic& traffic = *message.add_traffic();
    if (kind) traffic.set_kind(static_cast<v1::Reshard::Step::Kind>(*kind));
    traffic.set_op(op);
    Copy(mesh_dims, *traffic.mutable_mesh_dims());
    Encode(cost, *traffic.mutable_cost());
  }
  Encode(summary.time, *message.mutable_time());
  for (const auto& [op, count, cost] : summary.replays) {
    v1::PlanSummary::Replays& replays = *message.add_replays();
    replays.set_op(op);
    replays.set_count(count);
    Encode(cost, *replays.mutable_cost());
  }
  Encode(summary.memory, *message.mutable_memory());
  for (const Summary::Memory& point : summary.memory_curve) {
    Encode(point, *message.add_memory_curve());
  }
  for (const auto& [names, count, input, zero_level, read_as] :
       summary.input_groups) {
    v1::PlanSummary::InputGroup& group = *message.add_input_groups();
    group.set_names(names);
    group.set_count(count);
    group.set_input(input);
    if (zero_level) group.set_zero_level(*zero_level);
    for (const TensorSpec& spec : read_as) Encode(spec, *group.add_read_as());
  }
  for (const Summary::SectionGroup& group : summary.section_groups) {
    EncodeGroup(group, *message.add_section_groups());
  }
}

}  // namespace shardplan::server
