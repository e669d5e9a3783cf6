#include "server/codec/plan.h"

#include <string>

#include "server/codec/attrs.h"
#include "server/codec/cost.h"
#include "server/codec/placement.h"

namespace shardplan::server {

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

void Encode(const Plan::Output& output,
            v1::PlanGraphResponse::Output& message) {
  message.set_name(output.name);
  Encode(output.tensor, *message.mutable_tensor());
  Encode(output.reshard, *message.mutable_reshard());
  message.set_gradient_of(output.gradient_of);
}

}  // namespace shardplan::server
