#include "core/program/program.h"

#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/cost/kernel_cost.h"
#include "core/rules/registry.h"

namespace shardplan {
namespace {

// Writes a value so that no other value, and no sequence of them, reads alike.
struct AppendValue {
  void operator()(bool flag) const { key += flag ? "T" : "F"; }
  void operator()(double number) const {
    absl::StrAppendFormat(&key, "%a;", number);
  }
  void operator()(absl::string_view text) const {
    absl::StrAppend(&key, "'", text.size(), ":", text);
  }
  void operator()(const IntList& list) const {
    absl::StrAppend(&key, "[", absl::StrJoin(list, ","), "]");
  }

  std::string& key;
};

std::string OpKey(const NodeCall& call, const Ids& input_types) {
  std::string key;
  const AppendValue append = {key};
  append(absl::string_view(call.rule->op));
  absl::StrAppend(&key, absl::StrJoin(input_types, ","), ";", call.gradient_of);

  for (const auto& [name, value] : call.attrs) {
    append(name);
    std::visit(append, value);
  }
  for (const TensorSpec& output : call.output_specs) {
    append(output.shape);
    absl::StrAppend(&key, output.absent ? "absent" : DTypeName(output.dtype));
  }
  return key;
}

}  // namespace

bool Pin::Admits(const DistAttr& placement) const {
  DistAttr closed;
  for (const Cuts cuts : placement.cuts) {
    Cuts& kept = closed.cuts.emplace_back();
    for (const int mesh_dim : cuts) {
      if (!open_mesh_dims.contains(mesh_dim)) kept.push_back(mesh_dim);
    }
  }
  for (const int mesh_dim : placement.partials.mesh_dims() - open_mesh_dims) {
    closed.partials.Add(mesh_dim, placement.partials[mesh_dim]);
  }
  return closed == dist_attr;
}

int Program::InternType(ShapeView shape, DType dtype) {
  const auto [entry, is_new] = type_ids_.try_emplace(
      std::pair(Shape(shape.begin(), shape.end()), dtype), types.size());
  if (is_new) {
    types.push_back({.shape = entry->first.first, .dtype = dtype});
    types.back().dist_attr.cuts.resize(shape.size());
  }
  return entry->second;
}

absl::StatusOr<int> Program::InternOp(NodeCall& call) {
  Ids input_types;
  for (const int input : call.inputs) {
    input_types.push_back(input == kNone ? kNone : tensors[input].type);
  }
  std::string key = OpKey(call, input_types);
  if (const auto known = op_ids_.find(key); known != op_ids_.end()) {
    return known->second;
  }

  TypedOp op = {.rule = call.rule,
                .attrs = std::move(call.attrs),
                .input_types = input_types};
  for (const int type : input_types) {
    op.inputs.push_back(type == kNone ? TensorSpec{.absent = true}
                                      : types[type]);
  }
  Signature& signature = op.signature;
  ASSIGN_OR_RETURN(
      signature, ApplyRule(*call.rule, op.inputs, call.output_specs, op.attrs));
  // A custom rule has no way to tell its results' dtypes.
  const bool is_custom = BuiltinRules().Find(call.rule->op) == nullptr;
  for (size_t i = 0; i < call.output_specs.size(); ++i) {
    const TensorSpec& stated = call.output_specs[i];
    if (call.gradient_of != kNone) {
      signature.outputs[i].present &= !stated.absent;
    } else if (!is_custom || stated.absent) {
      continue;
    }
    signature.outputs[i].dtype = stated.dtype;
  }
  RETURN_IF_ERROR(CheckPriceable(signature, op.inputs));
  for (const Operand& output : signature.outputs) {
    op.output_types.push_back(
        output.present
            ? InternType(signature.ShapeOf(output.dims), output.dtype)
            : kNone);
  }
  ops.push_back(std::move(op));
  return op_ids_[std::move(key)] = static_cast<int>(ops.size()) - 1;
}

int Program::AddInput(const TensorSpec& spec) {
  tensors.push_back(
      {.type = InternType(spec.shape, spec.dtype), .persistent = true});
  return input_count++;
}

absl::Status Program::AddNode(NodeCall call, Role role, int backward_of) {
  ASSIGN_OR_RETURN(const int op, InternOp(call));
  Node node = {op, std::move(call.inputs), {}, role, backward_of};
  int values = 0;
  int weights = 0;
  for (size_t slot = 0; slot < node.inputs.size(); ++slot) {
    const int input = node.inputs[slot];
    if (input == kNone || ops[op].signature.inputs[slot].shape_only) continue;
    ++values;
    weights += static_cast<int>(tensors[input].kind == TensorKind::kWeight);
  }
  const bool is_weight = weights > 0 && weights == values;
  for (const int type : ops[op].output_types) {
    const auto slot = static_cast<int>(node.outputs.size());
    node.outputs.push_back(type == kNone ? kNone
                                         : static_cast<int>(tensors.size()));
    if (type == kNone) continue;
    tensors.push_back(
        {.type = type,
         .producer = static_cast<int>(nodes.size()),
         .slot = slot,
         .kind = is_weight ? TensorKind::kWeight : TensorKind::kActivation});
  }
  nodes.push_back(std::move(node));
  return absl::OkStatus();
}

void Program::Rearrange(const std::vector<int>& order) {
  std::vector<int> positions(nodes.size(), kNone);
  std::vector<Node> kept;
  kept.reserve(order.size());
  for (const int node : order) {
    positions[node] = static_cast<int>(kept.size());
    kept.push_back(std::move(nodes[node]));
  }
  nodes = std::move(kept);
  const auto renumber = [&](int& node) {
    if (node != kNone) node = positions[node];
  };
  for (Node& node : nodes) {
    renumber(node.gradient);
    renumber(node.replay);
  }
  for (Tensor& tensor : tensors) renumber(tensor.producer);
}

void Program::NameUniquely(int tensor, const std::string& stem) {
  std::string name = stem;
  for (int attempt = tensor; !Name(tensor, name); ++attempt) {
    name = absl::StrCat(stem, "~", attempt);
  }
}

bool Program::Name(int tensor, absl::string_view name) {
  if (!tensor_named_.try_emplace(name, tensor).second) return false;
  tensors[tensor].name = std::string(name);
  return true;
}

int Program::Find(absl::string_view name) const {
  const auto entry = tensor_named_.find(name);
  return entry == tensor_named_.end() ? kNone : entry->second;
}

std::string Program::Describe(absl::string_view op, const Ids& inputs) const {
  constexpr size_t kMaxShown = 6;
  const auto append = [&](std::string* out, int input) {
    out->append(Quote(input == kNone ? "" : tensors[input].name));
  };
  return absl::StrCat(
      op, "(",
      absl::StrJoin(absl::MakeConstSpan(inputs).subspan(0, kMaxShown), ", ",
                    append),
      inputs.size() > kMaxShown ? ", ...)" : ")");
}

}  // namespace shardplan
