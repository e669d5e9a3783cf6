#include "core/rules/gradient.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/strip.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/rules/signature_builder.h"

namespace shardplan {
namespace {

constexpr absl::string_view kSuffix = "_grad";
constexpr int kNotTaken = -1;

void AddGradientsOf(const OperandSpecs& operands, OperandSpecs& gradients) {
  for (OperandSpec spec : operands) {
    absl::StrAppend(&spec.name, kSuffix);
    gradients.push_back(std::move(spec));
  }
}

absl::flat_hash_map<absl::string_view, int> IndexByName(
    const OperandSpecs& operands) {
  absl::flat_hash_map<absl::string_view, int> index;
  for (int i = 0; i < operands.size(); ++i) index[operands[i].name] = i;
  return index;
}

// Limits the forward op's cuts to those that its gradient can follow.
void RestrictReducedFactors(bool takes_results, Signature& signature) {
  for (Factor& factor : signature.factors) {
    if (factor.reduce == Reduce::kNone || factor.reduce == Reduce::kSum) {
      continue;
    }
    // A shard can tell whether it holds the extreme only from the result.
    const bool extreme =
        factor.reduce == Reduce::kMax || factor.reduce == Reduce::kMin;
    const bool mean = factor.reduce == Reduce::kAvg;
    if (mean) factor.owes.insert(ObligationKind::kGlobalCount);
    factor.role = std::max(factor.role, mean || (extreme && takes_results)
                                            ? Factor::Role::kAvoided
                                            : Factor::Role::kWhole);
  }
}

// The signature function of a gradient op.
class Derivation {
 public:
  Derivation(const Rule& forward, const GradientSpec& spec);
  absl::StatusOr<Signature> operator()(const OpCall& call) const;

 private:
  // What one of the gradient op's inputs is to the forward op.
  struct Source {
    enum class Kind { kInput, kResult, kResultGradient };
    Kind kind;
    int index;  // Among the forward op's declared inputs or outputs.
    bool shape_only;
  };

  void GatherResults(const OpCall& call, Arguments& results) const;
  absl::Status GatherInputs(const OpCall& call, TensorSpecs& recovered,
                            OpCall& forward_call) const;
  absl::Status Rewire(const OpCall& call, Signature& signature) const;

  Rule forward_;
  OperandSpecs inputs_;
  RecoverFunction recover_;
  Lead lead_;
  bool sums_;
  std::vector<Source> sources_;      // Per gradient input.
  std::vector<int> taken_as_;        // Per forward input: the gradient input.
  std::vector<int> differentiated_;  // Per gradient output: the forward input.
  bool takes_results_ = false;
  bool takes_seed_;
  int first_gradient_ = kNotTaken;
};

Derivation::Derivation(const Rule& forward, const GradientSpec& spec)
    : forward_(forward),
      inputs_(spec.inputs),
      recover_(spec.recover),
      lead_(spec.lead),
      sums_(spec.sums),
      taken_as_(forward.inputs.size(), kNotTaken),
      takes_seed_(spec.inputs.Find("seed_offset") >= 0) {
  if (spec.forward_signature) forward_.signature = spec.forward_signature;
  const auto inputs = IndexByName(forward.inputs);
  const auto results = IndexByName(forward.outputs);
  for (int i = 0; i < inputs_.size(); ++i) {
    const std::string& name = inputs_[i].name;
    if (inputs.contains(name)) {
      taken_as_[inputs.at(name)] = i;
      sources_.push_back({Source::Kind::kInput, inputs.at(name),
                          spec.shape_only.Find(name) >= 0});
    } else if (results.contains(name)) {
      takes_results_ = true;
      sources_.push_back({Source::Kind::kResult, results.at(name)});
    } else {
      if (first_gradient_ == kNotTaken) first_gradient_ = i;
      sources_.push_back({Source::Kind::kResultGradient,
                          results.at(absl::StripSuffix(name, kSuffix))});
    }
  }
  for (const OperandSpec& output : spec.outputs) {
    differentiated_.push_back(
        inputs.at(absl::StripSuffix(output.name, kSuffix)));
  }
}

// The forward op's outputs, as far as the call shows them.
void Derivation::GatherResults(const OpCall& call, Arguments& results) const {
  for (int i = 0; i < inputs_.size(); ++i) {
    if (sources_[i].kind == Source::Kind::kInput) continue;
    const auto [first, count] = inputs_.Locate(i, call.input_count());
    const size_t end = sources_[i].index + count;
    if (results.size() < end) results.resize(end);
    std::copy_n(&call.inputs[first], count, &results[sources_[i].index]);
  }
}

absl::Status Derivation::GatherInputs(const OpCall& call,
                                      TensorSpecs& recovered,
                                      OpCall& forward_call) const {
  if (recover_) {
    ASSIGN_OR_RETURN(recovered, recover_(call));
  }
  // The first gradient takes the blame if a missing input does not fit.
  Argument stand_in =
      call.inputs[inputs_.Locate(first_gradient_, call.input_count()).first];
  size_t next_recovered = 0;
  for (int i = 0; i < forward_.inputs.size(); ++i) {
    if (taken_as_[i] != kNotTaken) {
      const auto [first, count] =
          inputs_.Locate(taken_as_[i], call.input_count());
      for (int flat = first; flat < first + count; ++flat) {
        forward_call.inputs.push_back(call.inputs[flat]);
      }
    } else if (!recover_) {
      stand_in.present = !forward_.inputs[i].is_optional;
      stand_in.shape =
          stand_in.present ? forward_call.outputs[0].shape : ShapeView();
      stand_in.dtype = forward_call.outputs[0].dtype;
      forward_call.inputs.push_back(stand_in);
    } else {
      do {
        const TensorSpec& input = recovered[next_recovered++];
        stand_in.present = !input.absent;
        stand_in.shape = input.shape;
        stand_in.dtype = input.dtype;
        forward_call.inputs.push_back(stand_in);
      } while (forward_.inputs[i].is_list && next_recovered < recovered.size());
    }
  }
  return absl::OkStatus();
}

// Replaces the forward op's operands in `signature` by the gradient op's.
absl::Status Derivation::Rewire(const OpCall& call,
                                Signature& signature) const {
  const auto forward_inputs = std::move(signature.inputs);
  const auto results = std::move(signature.outputs);
  signature.inputs.clear();
  signature.outputs.clear();

  for (int i = 0; i < inputs_.size(); ++i) {
    const Source& source = sources_[i];
    const bool is_input = source.kind == Source::Kind::kInput;
    const bool is_gradient = source.kind == Source::Kind::kResultGradient;
    const auto [first, count] = inputs_.Locate(i, call.input_count());
    const OperandSpecs::Range range =
        is_input ? forward_.inputs.Locate(source.index, forward_inputs.size())
                 : forward_.outputs.Locate(source.index, results.size());
    if (count != range.count) {
      return Invalid("inputs: got ", count, " tensors for ", inputs_[i].name,
                     ", but ", call.op, " needs ", range.count);
    }
    for (int j = 0; j < count; ++j) {
      const Operand& origin =
          is_input ? forward_inputs[range.first + j] : results[range.first + j];
      Operand& operand = signature.inputs.emplace_back();
      if (!call.Has(first + j)) continue;
      operand.dims = origin.dims;
      if (!origin.present) {
        // Scratch that the forward rule knows nothing of stays whole.
        for (const int64_t size : call.ShapeOf(first + j)) {
          operand.dims.push_back(signature.AddDim(size, /*factor_count=*/0));
        }
      } else if (!is_input) {
        RETURN_IF_ERROR(
            MatchShape(call, call.inputs[first + j], origin.dims, signature));
      }
      operand.dtype = call.DTypeOf(first + j);
      operand.present = true;
      operand.follows =
          lead_ == (is_gradient ? Lead::kForwardOperands : Lead::kGradients);
      operand.shape_only = source.shape_only;
      if (is_gradient) operand.linear_groups.insert(0);
    }
  }

  for (const int input : differentiated_) {
    const auto [first, count] =
        forward_.inputs.Locate(input, forward_inputs.size());
    for (int flat = first; flat < first + count; ++flat) {
      const Operand& origin = forward_inputs[flat];
      signature.outputs.push_back({.dims = origin.dims,
                                   .dtype = origin.dtype,
                                   .present = origin.present,
                                   .addend = origin.addend,
                                   .multiplied = origin.multiplied});
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Signature> Derivation::operator()(const OpCall& call) const {
  OpCall forward_call;
  forward_call.op = call.op;
  forward_call.allowed = call.allowed;
  forward_call.attrs = call.attrs;
  forward_call.attrs.AddDefaults(forward_.attrs);
  GatherResults(call, forward_call.outputs);
  TensorSpecs recovered;
  RETURN_IF_ERROR(GatherInputs(call, recovered, forward_call));

  absl::StatusOr<Signature> result = forward_.signature(forward_call);
  if (!result.ok()) return result;
  Signature& signature = *result;
  RETURN_IF_ERROR(Rewire(call, signature));
  RETURN_IF_ERROR(MatchGivenOutputs(call, signature));
  RestrictReducedFactors(takes_results_, signature);
  signature.is_gradient = true;
  signature.linear_kinds = {kLinearKinds};
  signature.all_or_nothing = false;
  signature.is_view = signature.is_view && !sums_;
  // Only a gradient that draws the forward op's numbers again needs its seeds.
  signature.random = signature.random && takes_seed_;
  return result;
}

}  // namespace

Rule DeriveGradient(const Rule& forward, GradientSpec spec) {
  if (spec.inputs.empty()) {
    spec.inputs = forward.inputs;
    AddGradientsOf(forward.outputs, spec.inputs);
  }
  if (spec.outputs.empty()) AddGradientsOf(forward.inputs, spec.outputs);
  return {.op = absl::StrCat(forward.op, kSuffix),
          .inputs = spec.inputs,
          .outputs = spec.outputs,
          .attrs = spec.attrs.value_or(forward.attrs),
          .signature = Derivation(forward, spec),
          .alias_of = forward.alias_of.empty()
                          ? ""
                          : absl::StrCat(forward.alias_of, kSuffix),
          .is_gradient = true};
}

}  // namespace shardplan
