#include "core/program/backward.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/program/flows.h"
#include "core/program/gradient_call.h"

namespace shardplan {
namespace {

using Kind = Tie::Kind;

// The op that the contract prescribes for seeds.
constexpr absl::string_view kFillOp = "full_like";

class Differentiator {
 public:
  Differentiator(const Graph& graph, const Training& training, RuleBook& rules,
                 Program& program)
      : graph_(graph),
        training_(training),
        rules_(rules),
        program_(program),
        sums_(program.tensors.size()) {}

  absl::Status Run() {
    ASSIGN_OR_RETURN(flows_, FindFlows(graph_, training_, program_));
    RETURN_IF_ERROR(FindSeeds());
    CountShares();
    for (int node = program_.forward_nodes - 1; node >= 0; --node) {
      const bool starts_pass = node == program_.forward_nodes - 1 ||
                               program_.nodes[node].chunk != chunk_;
      segment_ = program_.nodes[node].segment;
      chunk_ = program_.nodes[node].chunk;
      if (starts_pass) RETURN_IF_ERROR(AddSeeds());
      if (IsNeeded(node)) RETURN_IF_ERROR(Differentiate(node));
    }
    for (int input = 0; input < program_.input_count; ++input) {
      RETURN_IF_ERROR(AddOutput(input));
    }
    return absl::OkStatus();
  }

 private:
  // Of a forward tensor's gradient.
  struct Sum {
    int share_count = 0;  // How many gradients add up to it.
    int shares_seen = 0;
    Ids shares;  // Those that are not yet summed.
    int gradient = kNone;
  };

  // Where a gradient enters: at the loss, or else at an output.
  struct Seed {
    int tensor;
    int output = kNone;
  };

  absl::Status CheckSeed(absl::string_view field,
                         absl::string_view name) const {
    const int tensor = program_.Find(name);
    if (tensor == kNone || tensor < program_.input_count) {
      return Invalid(field, ": got ", Quote(name),
                     ", but no node produces a tensor of that name");
    }
    const TensorSpec& type = program_.TypeOf(tensor);
    if (name == training_.loss &&
        (ElementCount(type.shape) != 1 || !IsInexact(type.dtype))) {
      return Invalid(field, ": got ", Quote(name), ", which is ",
                     DTypeName(type.dtype), FormatSizes(type.shape),
                     ", but a loss is one floating-point number");
    }
    if (flows_[tensor].trained) return absl::OkStatus();
    return Invalid(field, ": got ", Quote(name),
                   ", but it depends on no parameter that is trained");
  }

  absl::Status FindSeeds() {
    if (!training_.loss.empty()) {
      RETURN_IF_ERROR(CheckSeed("training.loss", training_.loss));
      seeds_.push_back({program_.Find(training_.loss)});
    }
    absl::flat_hash_map<int, Output*> outputs;  // The first of each tensor.
    for (Output& output : program_.outputs) {
      if (!output.sent) outputs.try_emplace(output.tensor, &output);
    }
    for (size_t i = 0; i < training_.output_gradients.size(); ++i) {
      const std::string field = Indexed("training.output_gradients", i);
      const std::string& name = training_.output_gradients[i];
      Output* const output = outputs[program_.Find(name)];
      if (output == nullptr || output->gets_gradient) {
        return Invalid(field, ": got ", Quote(name),
                       ", but it names each of graph.outputs at most once, "
                       "and nothing else");
      }
      RETURN_IF_ERROR(CheckSeed(field, name));
      output->gets_gradient = true;
    }
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      Output& output = program_.outputs[i];
      if (!output.gets_gradient) continue;
      seeds_.push_back({output.tensor, i});
      const TensorSpec& type = program_.TypeOf(output.tensor);
      // The planner cuts a dim of size 1 only if there is no other.
      if (!output.pin && ElementCount(type.shape) == 1)
        output.pin = type.dist_attr;
      if (output.pin &&
          output.pin->cuts != ForGradient(type.shape, *output.pin).cuts) {
        return Invalid(Indexed("graph.outputs", i),
                       ".dist_attr: got a cut along a dim of size 1, but no "
                       "gradient can be "
                       "handed in that way");
      }
    }
    return absl::OkStatus();
  }

  bool PassesGradient(int node, int slot) const {
    return shardplan::PassesGradient(program_, flows_, node, slot);
  }

  bool HasGradient(int tensor) const {
    return tensor != kNone && sums_[tensor].share_count > 0;
  }

  bool IsNeeded(int node) const {
    return absl::c_any_of(program_.nodes[node].outputs,
                          [&](int output) { return HasGradient(output); });
  }

  void CountShares() {
    for (const Seed& seed : seeds_) ++sums_[seed.tensor].share_count;
    for (int node = program_.forward_nodes - 1; node >= 0; --node) {
      if (!IsNeeded(node)) continue;
      const Ids& inputs = program_.nodes[node].inputs;
      for (int slot = 0; slot < std::ssize(inputs); ++slot) {
        if (PassesGradient(node, slot)) ++sums_[inputs[slot]].share_count;
      }
    }
  }

  // For results that only the backward pass reads.
  void NameIfUnnamed(int tensor) {
    const Tensor& result = program_.tensors[tensor];
    if (!result.name.empty()) return;
    program_.NameUniquely(
        tensor, absl::StrCat(program_.OpOf(result.producer).rule->op, "_",
                             result.producer, ".out", result.slot));
  }

  absl::Status AddNode(NodeCall call, Role role, int backward_of) {
    RETURN_IF_ERROR(program_.AddNode(std::move(call), role, backward_of));
    program_.nodes.back().segment = segment_;
    program_.nodes.back().chunk = chunk_;
    return absl::OkStatus();
  }

  // Returns the new node's result.
  absl::StatusOr<int> AddHelper(Role role, Ids inputs, std::vector<Attr> attrs,
                                int served) {
    ASSIGN_OR_RETURN(const Rule* const rule,
                     rules_.Find(role == Role::kSum ? kSumOp : kFillOp));
    RETURN_IF_ERROR(AddNode({rule, std::move(inputs), std::move(attrs)}, role,
                            flows_[served].origin));
    return program_.nodes.back().outputs[0];
  }

  // Names a gradient of `tensor`, or a share of it, with this suffix.
  void Mark(int gradient, int tensor, absl::string_view suffix) {
    const Tensor& of = program_.tensors[tensor];
    program_.tensors[gradient].kind = of.kind == TensorKind::kWeight
                                          ? TensorKind::kGradient
                                          : TensorKind::kActivation;
    program_.NameUniquely(gradient, absl::StrCat(of.name, "@GRAD", suffix));
  }

  void SetGradient(int tensor, int gradient) {
    Mark(gradient, tensor, "");
    sums_[tensor].gradient = gradient;
  }

  // Returns a share of the tensor's gradient that no other node makes.
  absl::StatusOr<int> Fill(int tensor, Role role) {
    std::vector<Attr> attrs = {{"value", role == Role::kSeed ? 1.0 : 0.0}};
    const DType dtype = flows_[tensor].gradient_dtype;
    if (dtype != program_.TypeOf(tensor).dtype) {
      attrs.insert(attrs.begin(), {"dtype", DTypeName(dtype)});
    }
    return AddHelper(role, {tensor}, std::move(attrs), tensor);
  }

  absl::Status FillWithZeros(int tensor) {
    ASSIGN_OR_RETURN(const int zeros, Fill(tensor, Role::kZeros));
    SetGradient(tensor, zeros);
    return absl::OkStatus();
  }

  // Those of the chunk whose backward pass begins.
  absl::Status AddSeeds() {
    for (const auto [tensor, output] : seeds_) {
      if (program_.nodes[flows_[tensor].origin].chunk != chunk_) continue;
      ASSIGN_OR_RETURN(
          const int share,
          Fill(tensor, output == kNone ? Role::kSeed : Role::kGiven));
      program_.nodes.back().given_for = output;
      RETURN_IF_ERROR(AddShare(tensor, share));
    }
    return absl::OkStatus();
  }

  absl::Status AddOutput(int input) {
    const Graph::Input& stated = graph_.inputs[input];
    if (sums_[input].gradient == kNone) {
      // Another stage's gradient must still reach this copy of the parameter.
      if (stated.tied_stages == 0) return absl::OkStatus();
      RETURN_IF_ERROR(FillWithZeros(input));
    }
    program_.outputs.push_back({.tensor = sums_[input].gradient,
                                .gradient_of = input,
                                .sent = stated.received_by != kNone,
                                .stays = stated.stays,
                                .tied_stages = stated.tied_stages});
    if (!stated.parameter) return absl::OkStatus();
    program_.tensors[input].state_bytes_per_element =
        StateBytesPerElement(stated, training_, program_.TypeOf(input).dtype);
    return absl::OkStatus();
  }

  // Sums a tensor's shares as soon as the last is there, to free them early.
  absl::Status AddShare(int tensor, int share) {
    Sum& sum = sums_[tensor];
    if (sum.share_count == 1) {
      SetGradient(tensor, share);
      return absl::OkStatus();
    }
    const std::string suffix = absl::StrCat(".", sum.shares_seen++);
    Mark(share, tensor, suffix);
    sum.shares.push_back(share);
    const bool complete = sum.shares_seen == sum.share_count;
    if (!complete && std::ssize(sum.shares) < kMaxOperands.value) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const int total,
                     AddHelper(Role::kSum, sum.shares, {}, tensor));
    sum.shares = {total};
    if (complete) {
      SetGradient(tensor, total);
    } else {
      Mark(total, tensor, suffix + ".sum");
    }
    return absl::OkStatus();
  }

  absl::Status NoGradient(int node, absl::string_view why) const {
    return Invalid(Indexed("graph.nodes", node), ": got ",
                   program_.Describe(program_.OpOf(node).rule->op,
                                     program_.nodes[node].inputs),
                   " between a trained parameter and the loss, but ", why);
  }

  absl::StatusOr<const GradientCall*> CallFor(int node) {
    const int op = program_.nodes[node].op;
    if (!calls_.contains(op)) {
      absl::StatusOr<GradientCall> call =
          FindGradientCall(program_.ops[op], rules_);
      if (absl::IsNotFound(call.status())) {
        return NoGradient(node, "that op has no gradient rule");
      }
      if (!call.ok()) return NoGradient(node, call.status().message());
      calls_[op] = *std::move(call);
    }
    return &calls_.at(op);
  }

  // Checks that the gradient op covers every path through the node.
  absl::Status CheckCovers(const GradientCall& call, int node) const {
    const Node& forward = program_.nodes[node];
    std::vector<bool> taken(forward.outputs.size());
    for (const auto& [kind, slot] : call.input_ties) {
      if (kind == Kind::kOutputGradient) taken[slot] = true;
    }
    for (size_t slot = 0; slot < taken.size(); ++slot) {
      if (taken[slot] || !HasGradient(forward.outputs[slot])) continue;
      return NoGradient(
          node,
          absl::StrCat(call.rule->op, " takes no gradient of ",
                       Quote(program_.tensors[forward.outputs[slot]].name)));
    }
    std::vector<bool> given(program_.OpOf(node).signature.inputs.size());
    for (const Tie& tie : call.output_ties) given[tie.slot] = true;
    for (int slot = 0; slot < std::ssize(given); ++slot) {
      if (given[slot] || !PassesGradient(node, slot)) continue;
      return NoGradient(
          node,
          absl::StrCat(call.rule->op, " gives no gradient of ",
                       Quote(program_.tensors[forward.inputs[slot]].name)));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> OperandFor(const Tie& tie, const Node& forward) {
    const Ids& ids =
        tie.kind == Kind::kInput ? forward.inputs : forward.outputs;
    const int tensor = tie.slot < std::ssize(ids) ? ids[tie.slot] : kNone;
    if (tensor == kNone) return kNone;
    NameIfUnnamed(tensor);
    if (tie.kind != Kind::kOutputGradient) return tensor;
    if (sums_[tensor].gradient == kNone) {
      RETURN_IF_ERROR(FillWithZeros(tensor));
    }
    return sums_[tensor].gradient;
  }

  absl::Status Differentiate(int node) {
    ASSIGN_OR_RETURN(const GradientCall* const recipe, CallFor(node));
    RETURN_IF_ERROR(CheckCovers(*recipe, node));
    const Node forward = program_.nodes[node];  // The nodes move as they grow.
    NodeCall call = {.rule = recipe->rule,
                     .attrs = recipe->attrs,
                     .gradient_of = forward.op};
    for (const Tie& tie : recipe->input_ties) {
      ASSIGN_OR_RETURN(call.inputs.emplace_back(), OperandFor(tie, forward));
    }
    TensorSpecs wanted;
    for (const auto& [kind, slot] : recipe->output_ties) {
      TensorSpec& type = wanted.emplace_back(TensorSpec{.absent = true});
      if (!PassesGradient(node, slot)) continue;
      type = program_.TypeOf(forward.inputs[slot]);
      type.dtype = flows_[forward.inputs[slot]].gradient_dtype;
    }
    call.output_specs = wanted;
    const absl::Status status = AddNode(std::move(call), Role::kGradient, node);
    if (!status.ok()) {
      return NoGradient(node, absl::StrCat(recipe->rule->op,
                                           " refuses it: ", status.message()));
    }
    program_.nodes[node].gradient = static_cast<int>(program_.nodes.size()) - 1;
    TypedOp& op = program_.ops[program_.nodes.back().op];
    op.input_ties = recipe->input_ties;
    op.output_ties = recipe->output_ties;

    const Ids shares = program_.nodes.back().outputs;
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i].absent) continue;
      const int input = forward.inputs[recipe->output_ties[i].slot];
      if (shares[i] == kNone) {
        return NoGradient(
            node, absl::StrCat(recipe->rule->op, " gives no gradient of ",
                               Quote(program_.tensors[input].name)));
      }
      RETURN_IF_ERROR(AddShare(input, shares[i]));
    }
    return absl::OkStatus();
  }

  const Graph& graph_;
  const Training& training_;
  RuleBook& rules_;
  Program& program_;
  // These two are by forward tensor.
  std::vector<Flow> flows_;
  std::vector<Sum> sums_;
  std::vector<Seed> seeds_;
  // Whose backward pass is being added.
  int segment_ = 0;
  int chunk_ = 0;
  absl::node_hash_map<int, GradientCall> calls_;  // By forward op.
};

}  // namespace

DistAttr ForGradient(ShapeView shape, const DistAttr& dist_attr) {
  DistAttr usable = {dist_attr.cuts};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) usable.cuts[dim] = {};
  }
  return usable;
}

absl::Status AddBackwardPass(const Graph& graph, const Training& training,
                             RuleBook& rules, Program& program) {
  return Differentiator(graph, training, rules, program).Run();
}

}  // namespace shardplan
