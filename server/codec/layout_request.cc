#include "server/codec/layout_request.h"

#include <optional>
#include <string>

#include "server/codec/cost.h"
#include "server/codec/placement.h"
#include "server/codec/plan.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using Request = v1::PlanGraphRequest;

void EncodeGraph(const Graph& graph, v1::Graph& message) {
  message.set_name(graph.name);
  for (const Graph::Input& input : graph.inputs) {
    v1::Graph::Input& encoded = *message.add_inputs();
    Encode(input, encoded);
    if (!input.pinned) encoded.mutable_tensor()->clear_dist_attr();
  }
  for (const Graph::Node& node : graph.nodes) {
    v1::Graph::Node& encoded = *message.add_nodes();
    Encode(node, encoded);
    encoded.set_scope(node.scope);
  }
  for (const Graph::Output& output : graph.outputs) {
    v1::Graph::Output& encoded = *message.add_outputs();
    encoded.set_name(output.name);
    if (output.pin) Encode(output.pin->dist_attr, *encoded.mutable_dist_attr());
  }
  for (const Graph::Pin& pin : graph.pins) {
    v1::Graph::Pin& encoded = *message.add_pins();
    encoded.set_tensor(pin.tensor);
    Encode(pin.placement.dist_attr, *encoded.mutable_dist_attr());
    Copy(pin.open_mesh_dims, *encoded.mutable_open_mesh_dims());
  }
}

std::string NameOrEmpty(std::optional<DType> dtype) {
  return dtype ? std::string(DTypeName(*dtype)) : "";
}

void EncodeTraining(const Training& training, Request::Training& message) {
  message.set_loss(training.loss);
  if (const auto& bytes = training.optimizer_bytes_per_element) {
    message.set_optimizer_bytes_per_element(*bytes);
  }
  Copy(training.output_gradients, *message.mutable_output_gradients());
  message.set_master_dtype(NameOrEmpty(training.master_dtype));
  message.set_compute_dtype(NameOrEmpty(training.compute_dtype));
  message.set_reduce_dtype(NameOrEmpty(training.reduce_dtype));
  message.set_microbatches(training.microbatches);
  message.set_recompute(training.recompute);
  message.set_overlap(training.overlap);
  if (const auto& pipeline = training.pipeline) {
    Request::Pipeline& encoded = *message.mutable_pipeline();
    encoded.set_mesh_dim(pipeline->mesh_dim);
    encoded.set_virtual_stages(pipeline->virtual_stages);
    Copy(pipeline->chunk_segments, *encoded.mutable_chunk_segments());
  }
  if (const auto& conventions = training.conventions) {
    Request::Conventions& encoded = *message.mutable_conventions();
    encoded.set_zero(conventions->zero);
    encoded.set_flat_buffers(conventions->flat_buffers);
    encoded.set_regather_activations(conventions->regather_activations);
    encoded.set_overlap_activations(conventions->overlap_activations);
  }
}

}  // namespace

void Encode(const LayoutRequest& request, Request& message) {
  const GraphQuery& query = request.query;
  v1::ProcessMesh& mesh = *message.mutable_process_mesh();
  Copy(request.mesh_shape, *mesh.mutable_shape());
  Copy(request.dim_names, *mesh.mutable_dim_names());
  EncodeGraph(query.graph, *message.mutable_graph());
  Encode(request.cluster, *message.mutable_cluster());
  message.set_policy(query.policy == Policy::kPropagate ? v1::PROPAGATE
                                                        : v1::CHEAPEST);
  if (query.training) {
    EncodeTraining(*query.training, *message.mutable_training());
  }
  message.set_relative_gap(query.relative_gap);
  message.set_dtensor_compatible(query.dtensor_compatible);
  message.set_fused(query.fused);
  message.set_context_parallel(request.context_parallel);
}

}  // namespace shardplan::server
