#include "core/program/check.h"

#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/placement/local.h"

namespace shardplan {
namespace {

constexpr int kNodesPerPoll = 256;

absl::Status Explained(const absl::Status& error, absl::string_view context) {
  return absl::Status(error.code(),
                      absl::StrCat(error.message(), " (", context, ")"));
}

class Checker {
 public:
  Checker(const Graph& graph, RuleBook& rules, const PlacementText& text,
          std::optional<DType> compute_dtype)
      : graph_(graph),
        rules_(rules),
        text_(text),
        compute_dtype_(compute_dtype) {}

  absl::StatusOr<Program> Run(const Stop& stop) && {
    RETURN_IF_ERROR(
        AddEach("graph.inputs", graph_.inputs, &Checker::AddInput, stop));
    RETURN_IF_ERROR(
        AddEach("graph.nodes", graph_.nodes, &Checker::AddNode, stop));
    program_.forward_nodes = static_cast<int>(program_.nodes.size());
    RETURN_IF_ERROR(
        AddEach("graph.outputs", graph_.outputs, &Checker::AddOutput, stop));
    RETURN_IF_ERROR(AddEach("graph.pins", graph_.pins, &Checker::AddPin, stop));
    return std::move(program_);
  }

 private:
  template <typename Item>
  absl::Status AddEach(absl::string_view field, const std::vector<Item>& items,
                       absl::Status (Checker::*add)(const Item&),
                       const Stop& stop) {
    for (index_ = 0; index_ < std::ssize(items); ++index_) {
      if ((index_ + 1) % kNodesPerPoll == 0) RETURN_IF_ERROR(stop.Check());
      const absl::Status status = (this->*add)(items[index_]);
      if (!status.ok()) return Within(Indexed(field, index_), status);
    }
    return absl::OkStatus();
  }

  absl::Status Name(absl::string_view field, int tensor,
                    absl::string_view name) {
    if (!absent_.contains(name) &&
        (tensor == kNone ? program_.Find(name) == kNone
                         : program_.Name(tensor, name))) {
      if (tensor == kNone) absent_[name] = index_;
      return absl::OkStatus();
    }
    const int rival = program_.Find(name);
    const int node =
        rival == kNone ? absent_.at(name) : program_.tensors[rival].producer;
    return Invalid(field, ": got ", Quote(name), ", but ",
                   node == kNone ? Indexed("graph.inputs", rival)
                                 : Indexed("graph.nodes", node),
                   " already defines that name");
  }

  absl::Status NotDefined(absl::string_view field,
                          absl::string_view name) const {
    if (absent_.contains(name)) {
      return Invalid(field, ": got ", Quote(name), ", but ",
                     Indexed("graph.nodes", absent_.at(name)),
                     " does not produce that result with its attributes");
    }
    for (size_t i = program_.nodes.size(); i < graph_.nodes.size(); ++i) {
      if (!absl::c_linear_search(graph_.nodes[i].outputs, name)) continue;
      return Invalid(
          field, ": got ", Quote(name), ", but only ",
          Indexed("graph.nodes", i),
          " produces it; nodes go in execution order, with no cycle");
    }
    return Invalid(field, ": got ", Quote(name),
                   ", but no input or node defines that name");
  }

  absl::Status AddInput(const Graph::Input& input) {
    if (input.name.empty()) {
      return Invalid("name: got nothing, but an input needs a name");
    }
    if (input.tensor.absent) {
      return Invalid("tensor.absent: got true for ", Quote(input.name),
                     ", but an absent operand is written \"\" in its node");
    }
    const absl::Status known = CheckSizesKnown(input.tensor.shape);
    if (!known.ok()) {
      return Explained(Within("tensor", known), Quote(input.name));
    }
    TensorSpec type = input.tensor;
    if (input.parameter && IsFloating(type.dtype)) {
      type.dtype = compute_dtype_.value_or(type.dtype);
    }
    const int tensor = program_.AddInput(type);
    Tensor& added = program_.tensors[tensor];
    if (input.parameter) added.kind = TensorKind::kWeight;
    added.received_by = input.received_by;
    added.persistent = input.received_by == kNone;
    if (input.pinned) {
      Attach({.dist_attr = input.tensor.dist_attr,
              .field = Indexed("graph.inputs", index_)},
             tensor);
    }
    return Name("name", tensor, input.name);
  }

  absl::Status AddNode(const Graph::Node& node) {
    ASSIGN_OR_RETURN(const Rule* const rule, rules_.Find(node.op));
    Ids inputs;
    for (const std::string& name : node.inputs) {
      inputs.push_back(program_.Find(name));
      if (inputs.back() != kNone || name.empty()) continue;
      return NotDefined(Indexed("inputs", inputs.size() - 1), name);
    }
    absl::Status status = Apply(node, *rule, inputs);
    if (status.ok()) return status;
    std::string context =
        absl::StrCat("in ", program_.Describe(rule->op, inputs));
    for (const std::string& name : node.outputs) {
      if (name.empty()) continue;
      absl::StrAppend(&context, " -> ", Quote(name));
      break;
    }
    return Explained(status, context);
  }

  absl::Status Apply(const Graph::Node& node, const Rule& rule,
                     const Ids& inputs) {
    for (size_t i = 0; i < node.output_specs.size(); ++i) {
      if (MeshDimsOf(node.output_specs[i].dist_attr).empty()) continue;
      return Invalid(Indexed("output_specs", i),
                     ".dist_attr: got a placement, but only graph.pins place "
                     "a node's results");
    }
    const absl::Status status =
        program_.AddNode({&rule, inputs, node.attrs, node.output_specs});
    // A node gives as output_specs what a single op's request calls outputs.
    absl::string_view message = status.message();
    if (absl::ConsumePrefix(&message, "outputs")) {
      return Invalid("output_specs", message);
    }
    RETURN_IF_ERROR(status);

    program_.nodes.back().recompute = node.recompute;
    const Ids& outputs = program_.nodes.back().outputs;
    if (node.outputs.size() > outputs.size()) {
      return Invalid("outputs: got ", node.outputs.size(), " names, but ",
                     rule.op, " has ", outputs.size(), " results here: (",
                     rule.outputs.ToString(), ")");
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      RETURN_IF_ERROR(Name(Indexed("outputs", i), outputs[i], node.outputs[i]));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<DistAttr> Fit(const LooseDistAttr& loose, int tensor) const {
    const TensorSpec& type = program_.TypeOf(tensor);
    const std::string name = Quote(program_.tensors[tensor].name);
    DistAttr dist_attr = loose.dist_attr;
    if (dist_attr.cuts.empty()) dist_attr.cuts.resize(type.rank());
    if (std::ssize(dist_attr.cuts) != type.rank()) {
      return Invalid("dist_attr.", loose.multi_dims ? "multi_" : "",
                     "dims_mapping: got ", dist_attr.cuts.size(),
                     " entries, but ", name, " has ", type.rank(), " dims");
    }
    for (const int mesh_dim : dist_attr.partials.mesh_dims()) {
      if (CanHold(type.dtype, dist_attr.partials[mesh_dim])) continue;
      return Invalid("dist_attr.partial: got ",
                     ReduceName(dist_attr.partials[mesh_dim]), ", but ", name,
                     " is ", DTypeName(type.dtype), ", which cannot hold it");
    }
    return dist_attr;
  }

  absl::Status AddOutput(const Graph::Output& output) {
    Output result = {.tensor = program_.Find(output.name),
                     .sent = output.sent,
                     .stays = output.stays,
                     .gets_gradient = output.returns_gradient};
    if (result.tensor == kNone) return NotDefined("name", output.name);
    if (output.pin) {
      ASSIGN_OR_RETURN(result.pin, Fit(*output.pin, result.tensor));
    }
    program_.outputs.push_back(std::move(result));
    return absl::OkStatus();
  }

  absl::Status AddPin(const Graph::Pin& given) {
    const int tensor = program_.Find(given.tensor);
    if (tensor == kNone) return NotDefined("tensor", given.tensor);
    Pin pin = {.open_mesh_dims = given.open_mesh_dims,
               .field = Indexed("graph.pins", index_)};
    ASSIGN_OR_RETURN(pin.dist_attr, Fit(given.placement, tensor));
    const MeshDimSet both = MeshDimsOf(pin.dist_attr) & pin.open_mesh_dims;
    if (!both.empty()) {
      return Invalid("open_mesh_dims: got ", *both.begin(),
                     ", but dist_attr already places ", Quote(given.tensor),
                     " along that mesh dim");
    }
    const Pin* const earlier = program_.PinOf(tensor);
    if (earlier == nullptr) {
      Attach(std::move(pin), tensor);
    } else if (!Implies(*earlier, pin)) {
      if (!Implies(pin, *earlier)) {
        return Invalid("dist_attr: got ", text_.Format(pin.dist_attr), " for ",
                       Quote(given.tensor), ", but ", earlier->field,
                       " already pins it to ",
                       text_.Format(earlier->dist_attr));
      }
      Attach(std::move(pin), tensor);
    }
    return absl::OkStatus();
  }

  static bool Implies(const Pin& strict, const Pin& loose) {
    return (strict.open_mesh_dims - loose.open_mesh_dims).empty() &&
           loose.Admits(strict.dist_attr);
  }

  void Attach(Pin pin, int tensor) {
    program_.tensors[tensor].pin = static_cast<int>(program_.pins.size());
    program_.pins.push_back(std::move(pin));
  }

  const Graph& graph_;
  RuleBook& rules_;
  const PlacementText& text_;
  const std::optional<DType> compute_dtype_;
  Program program_;
  int index_ = 0;  // Of the item that is being added.
  // The names of results that their nodes do not produce, and those nodes.
  absl::flat_hash_map<absl::string_view, int> absent_;
};

}  // namespace

absl::StatusOr<Program> CheckGraph(const Graph& graph, RuleBook& rules,
                                   const PlacementText& text, const Stop& stop,
                                   std::optional<DType> compute_dtype) {
  return Checker(graph, rules, text, compute_dtype).Run(stop);
}

}  // namespace shardplan
