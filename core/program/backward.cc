#include "core/program/backward.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/node_hash_map.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/program/gradient_call.h"

namespace shardplan {
namespace {

using Kind = Tie::Kind;

// The ops that the contract prescribes for seeds and for sums of gradients.
constexpr absl::string_view kFillOp = "full_like";
constexpr absl::string_view kSumOp = "add_n";

class Differentiator {
 public:
  Differentiator(RuleBook& rules, Program& program)
      : rules_(rules), program_(program), flows_(program.tensors.size()) {}

  absl::Status Run(const Graph& graph, const Training& training) {
    ASSIGN_OR_RETURN(const int loss, FindLoss(training.loss));
    RETURN_IF_ERROR(MarkTrained(graph));
    if (!flows_[loss].trained) {
      return Invalid("training.loss: got ", Quote(training.loss),
                     ", but it depends on no parameter that is trained");
    }
    CountShares(loss);
    RETURN_IF_ERROR(Fill(loss, Role::kSeed));
    for (int node = program_.forward_nodes - 1; node >= 0; --node) {
      if (IsNeeded(node)) RETURN_IF_ERROR(Differentiate(node));
    }
    for (int input = 0; input < program_.input_count; ++input) {
      if (flows_[input].gradient == kNone) continue;
      program_.outputs.push_back(
          {.tensor = flows_[input].gradient, .gradient_of = input});
      program_.tensors[input].state_bytes_per_element =
          training.optimizer_bytes_per_element;
    }
    return absl::OkStatus();
  }

 private:
  // Of a forward tensor.
  struct Flow {
    bool trained = false;  // It changes with some trained parameter.
    int origin = kNone;    // Its producer, or an input's first reader.
    int share_count = 0;   // How many gradients add up to its own.
    int shares_seen = 0;
    Ids shares;  // Those that are not yet summed.
    int gradient = kNone;
  };

  absl::StatusOr<int> FindLoss(absl::string_view name) const {
    const int loss = program_.Find(name);
    if (loss == kNone || loss < program_.input_count) {
      return Invalid("training.loss: got ", Quote(name),
                     ", but no node produces a tensor of that name");
    }
    const TensorSpec& type = program_.TypeOf(loss);
    if (ElementCount(type.shape) != 1 || !IsInexact(type.dtype)) {
      return Invalid("training.loss: got ", Quote(name), ", which is ",
                     DTypeName(type.dtype), FormatSizes(type.shape),
                     ", but a loss is one floating-point number");
    }
    return loss;
  }

  bool PassesGradient(int node, int slot) const {
    const Ids& inputs = program_.nodes[node].inputs;
    if (slot >= std::ssize(inputs) || inputs[slot] == kNone) return false;
    const Operand& operand = program_.OpOf(node).signature.inputs[slot];
    return flows_[inputs[slot]].trained && !operand.shape_only &&
           !operand.detached;
  }

  absl::Status MarkTrained(const Graph& graph) {
    for (int i = 0; i < program_.input_count; ++i) {
      const Graph::Input& input = graph.inputs[i];
      flows_[i].trained = input.parameter && !input.frozen;
      if (!flows_[i].trained || IsInexact(input.tensor.dtype)) continue;
      return Invalid(Indexed("graph.inputs", i), ".tensor.dtype: got ",
                     DTypeName(input.tensor.dtype), " for ", Quote(input.name),
                     ", but only a frozen parameter may be of an exact type");
    }
    for (int node = 0; node < program_.forward_nodes; ++node) {
      const Ids& inputs = program_.nodes[node].inputs;
      bool trained = false;
      for (int slot = 0; slot < std::ssize(inputs); ++slot) {
        trained |= PassesGradient(node, slot);
        if (inputs[slot] == kNone) continue;
        int& origin = flows_[inputs[slot]].origin;
        if (origin == kNone) origin = node;
      }
      for (const int output : program_.nodes[node].outputs) {
        if (output == kNone) continue;
        flows_[output] = {trained && IsInexact(program_.TypeOf(output).dtype),
                          node};
      }
    }
    return absl::OkStatus();
  }

  bool HasGradient(int tensor) const {
    return tensor != kNone && flows_[tensor].share_count > 0;
  }

  bool IsNeeded(int node) const {
    return absl::c_any_of(program_.nodes[node].outputs,
                          [&](int output) { return HasGradient(output); });
  }

  void CountShares(int loss) {
    flows_[loss].share_count = 1;
    for (int node = program_.forward_nodes - 1; node >= 0; --node) {
      if (!IsNeeded(node)) continue;
      const Ids& inputs = program_.nodes[node].inputs;
      for (int slot = 0; slot < std::ssize(inputs); ++slot) {
        if (PassesGradient(node, slot)) ++flows_[inputs[slot]].share_count;
      }
    }
  }

  void NameUniquely(int tensor, const std::string& stem) {
    std::string name = stem;
    for (int attempt = tensor; !program_.Name(tensor, name); ++attempt) {
      name = absl::StrCat(stem, "~", attempt);
    }
  }

  // For results that only the backward pass reads.
  void NameIfUnnamed(int tensor) {
    const Tensor& result = program_.tensors[tensor];
    if (!result.name.empty()) return;
    NameUniquely(tensor,
                 absl::StrCat(program_.OpOf(result.producer).rule->op, "_",
                              result.producer, ".out", result.slot));
  }

  // Returns the new node's result.
  absl::StatusOr<int> AddHelper(Role role, Ids inputs, std::vector<Attr> attrs,
                                int served) {
    ASSIGN_OR_RETURN(const Rule* const rule,
                     rules_.Find(role == Role::kSum ? kSumOp : kFillOp));
    RETURN_IF_ERROR(
        program_.AddNode({rule, std::move(inputs), std::move(attrs)}, role,
                         flows_[served].origin));
    return program_.nodes.back().outputs[0];
  }

  // Names a gradient of `tensor`, or a share of it, with this suffix.
  void Mark(int gradient, int tensor, absl::string_view suffix) {
    const Tensor& of = program_.tensors[tensor];
    program_.tensors[gradient].kind = of.kind == TensorKind::kWeight
                                          ? TensorKind::kGradient
                                          : TensorKind::kActivation;
    NameUniquely(gradient, absl::StrCat(of.name, "@GRAD", suffix));
  }

  void SetGradient(int tensor, int gradient) {
    Mark(gradient, tensor, "");
    flows_[tensor].gradient = gradient;
  }

  // Gives `tensor` a gradient of ones, as the seed, or else of zeros.
  absl::Status Fill(int tensor, Role role) {
    NameIfUnnamed(tensor);
    const double value = role == Role::kSeed ? 1 : 0;
    ASSIGN_OR_RETURN(const int filled,
                     AddHelper(role, {tensor}, {{"value", value}}, tensor));
    SetGradient(tensor, filled);
    return absl::OkStatus();
  }

  // Sums a tensor's shares as soon as the last is there, to free them early.
  absl::Status AddShare(int tensor, int share) {
    Flow& flow = flows_[tensor];
    if (flow.share_count == 1) {
      SetGradient(tensor, share);
      return absl::OkStatus();
    }
    const std::string suffix = absl::StrCat(".", flow.shares_seen++);
    Mark(share, tensor, suffix);
    flow.shares.push_back(share);
    const bool complete = flow.shares_seen == flow.share_count;
    if (!complete && std::ssize(flow.shares) < kMaxOperands.value) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const int sum,
                     AddHelper(Role::kSum, flow.shares, {}, tensor));
    flow.shares = {sum};
    if (complete) {
      SetGradient(tensor, sum);
    } else {
      Mark(sum, tensor, suffix + ".sum");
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
    if (flows_[tensor].gradient == kNone)
      RETURN_IF_ERROR(Fill(tensor, Role::kZeros));
    return flows_[tensor].gradient;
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
      wanted.push_back(PassesGradient(node, slot)
                           ? program_.TypeOf(forward.inputs[slot])
                           : TensorSpec{.absent = true});
    }
    call.output_specs = wanted;
    const absl::Status status =
        program_.AddNode(std::move(call), Role::kGradient, node);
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

  RuleBook& rules_;
  Program& program_;
  std::vector<Flow> flows_;
  absl::node_hash_map<int, GradientCall> calls_;  // By forward op.
};

}  // namespace

absl::Status AddBackwardPass(const Graph& graph, const Training& training,
                             RuleBook& rules, Program& program) {
  // With the largest tensors, this still keeps every sum finite.
  constexpr double kMostBytesPerElement = 1e6;
  const double bytes = training.optimizer_bytes_per_element;
  if (std::isnan(bytes) || bytes < 0 || bytes > kMostBytesPerElement) {
    return Invalid("training.optimizer_bytes_per_element: got ", bytes,
                   ", but it is from 0 to ", kMostBytesPerElement);
  }
  return Differentiator(rules, program).Run(graph, training);
}

}  // namespace shardplan
