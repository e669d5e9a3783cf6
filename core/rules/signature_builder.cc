#include "core/rules/signature_builder.h"

#include <algorithm>
#include <utility>

#include "core/base/errors.h"
#include "core/base/status_macros.h"

namespace shardplan {
namespace {

using Role = Factor::Role;

// Every signature's first dim, shared by all dims of size 1.
constexpr Dim kUnitDim{0};

// Room for so many spares most rules a second allocation.
constexpr int kUsualBuffers = 4;

absl::Status Misfit(const OpCall& call, const Argument& argument,
                    absl::string_view relation, const Shape& needed) {
  return Invalid(argument.Field(), ".shape: got ", FormatSizes(argument.shape),
                 ", but ", call.op, " needs ", relation, FormatSizes(needed));
}

}  // namespace

absl::Status MatchShape(const OpCall& call, const Argument& argument,
                        const Dims& dims, Signature& signature) {
  if (signature.Settle(dims, argument.shape)) return absl::OkStatus();
  return Misfit(call, argument, "", signature.ShapeOf(dims));
}

absl::Status MatchGivenOutputs(const OpCall& call, Signature& signature) {
  const auto& outputs = signature.outputs;
  if (call.outputs.size() > outputs.size()) {
    return Invalid(call.outputs[outputs.size()].Field(), ": got ",
                   call.outputs.size(), " results, but ", call.op, " has ",
                   outputs.size());
  }
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    if (!call.HasOutput(i) || !outputs[i].present) continue;
    RETURN_IF_ERROR(
        MatchShape(call, call.outputs[i], outputs[i].dims, signature));
  }
  return absl::OkStatus();
}

SignatureBuilder::SignatureBuilder(const OpCall& call) : call_(call) {
  signature_.inputs.resize(call.inputs.size());
  signature_.AddDim(/*size=*/1, /*factor_count=*/0);
}

Dim SignatureBuilder::NewDim(int64_t size) {
  if (size == 1) return kUnitDim;
  signature_.dim_factors.push_back(signature_.factors.size());
  signature_.factors.push_back({.size = size});
  return signature_.AddDim(size, /*factor_count=*/1);
}

Dims SignatureBuilder::NewDims(ShapeView shape) {
  Dims dims;
  for (const int64_t size : shape) dims.push_back(NewDim(size));
  return dims;
}

Dim SignatureBuilder::WholeDim(int64_t size) {
  const Dim dim = NewDim(size);
  KeepWhole(dim);
  return dim;
}

Dims SignatureBuilder::WholeDims(ShapeView shape) {
  Dims dims = NewDims(shape);
  KeepWhole(dims);
  return dims;
}

Dim SignatureBuilder::Product(const Dims& parts) {
  if (parts.size() == 1) return parts[0];
  absl::InlinedVector<FactorId, 8> factors;
  for (const Dim part : parts) {
    for (const FactorId id : signature_.FactorsOf(part)) factors.push_back(id);
  }
  for (const FactorId id : factors) {
    signature_.dim_factors.push_back(id);
    // Chunks of a factor are chunks of the product only if they are equal.
    if (factors.size() > 1) signature_.factors[id].even = true;
  }
  return signature_.AddDim(ElementCount(signature_.ShapeOf(parts)),
                           factors.size());
}

Dim SignatureBuilder::Resized(Dim dim, int64_t size) {
  if (size == 1) return kUnitDim;
  Signature::DimEntry entry = signature_.dims[static_cast<int>(dim)];
  entry.size = size;
  signature_.dims.push_back(entry);
  return static_cast<Dim>(signature_.dims.size() - 1);
}

Dim SignatureBuilder::Routed(Dim rows, Dim targets) {
  if (rows == kUnitDim || targets == kUnitDim) return rows;
  const Dim arrived = Resized(rows, SizeOf(rows));
  signature_.routing = {.rows = signature_.FactorsOf(rows)[0],
                        .targets = signature_.FactorsOf(targets)[0],
                        .arrived = arrived};
  return arrived;
}

Dims SignatureBuilder::Input(int input) {
  Dims dims = NewDims(call_.ShapeOf(input));
  signature_.inputs[input].dims = dims;
  signature_.inputs[input].present = call_.Has(input);
  return dims;
}

SignatureBuilder& SignatureBuilder::Expect(int input, const Dims& dims) {
  if (!call_.Has(input)) return *this;
  if (status_.ok())
    status_ = MatchShape(call_, call_.inputs[input], dims, signature_);
  signature_.inputs[input].dims = dims;
  signature_.inputs[input].present = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::ExpectBroadcast(int input,
                                                    const Dims& leading,
                                                    const Dims& trailing) {
  if (!call_.Has(input)) return *this;
  const int own = call_.Rank(input) - trailing.size();
  bool fits = 0 <= own && own <= leading.size();
  Dims dims;
  for (int axis = 0; fits && axis < own; ++axis) {
    const int64_t size = call_.Size(input, axis);
    dims.push_back(size == 1 ? kUnitDim : leading[axis - own]);
    fits = SizesMatch(size, SizeOf(dims[axis]));
  }
  if (fits) return Expect(input, std::move(dims) + trailing);
  if (status_.ok()) {
    status_ = Misfit(call_, call_.inputs[input], "a shape that broadcasts to ",
                     signature_.ShapeOf(leading + trailing));
  }
  return *this;
}

Dims SignatureBuilder::BroadcastInputs() {
  if (call_.input_count() == 1) return Input(0);
  Shape shape;
  for (const Argument& input : call_.inputs) {
    shape = BroadcastShape(shape, input.shape);
  }
  Dims dims = NewDims(shape);
  for (int i = 0; i < call_.input_count(); ++i) ExpectBroadcast(i, dims);
  return dims;
}

SignatureBuilder& SignatureBuilder::Output(const Dims& dims,
                                           std::optional<DType> dtype) {
  Operand& output = signature_.outputs.emplace_back();
  output.dims = dims;
  output.dtype = dtype.value_or(call_.DTypeOf(0));
  output.present = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::OutputIf(bool produced, const Dims& dims,
                                             std::optional<DType> dtype) {
  if (produced) return Output(dims, dtype);
  signature_.outputs.emplace_back();
  return *this;
}

SignatureBuilder& SignatureBuilder::Separate() {
  signature_.outputs.back().separate = true;
  return *this;
}

template <typename Change>
SignatureBuilder& SignatureBuilder::ForEachFactor(const Dims& dims,
                                                  Change change) {
  for (const Dim dim : dims) {
    for (const FactorId id : signature_.FactorsOf(dim)) {
      change(signature_.factors[id]);
    }
  }
  return *this;
}

SignatureBuilder& SignatureBuilder::KeepWhole(const Dims& dims) {
  return ForEachFactor(dims, [](Factor& f) { f.role = Role::kWhole; });
}

SignatureBuilder& SignatureBuilder::KeepWhole(const Dims& dims, AxisSet axes) {
  for (const int axis : axes) KeepWhole(dims[axis]);
  return *this;
}

SignatureBuilder& SignatureBuilder::Avoid(const Dims& dims) {
  return ForEachFactor(
      dims, [](Factor& f) { f.role = std::max(f.role, Role::kAvoided); });
}

SignatureBuilder& SignatureBuilder::Reduced(const Dims& dims, Reduce kind) {
  if (kind == Reduce::kNone) return KeepWhole(dims);
  // A mean would weigh a short shard wrongly, and an empty one has no extreme.
  if (kind == Reduce::kAvg) Even(dims);
  if (kind == Reduce::kMax || kind == Reduce::kMin) NonEmpty(dims);
  return ForEachFactor(dims, [kind](Factor& f) { f.reduce = kind; });
}

SignatureBuilder& SignatureBuilder::Even(const Dims& dims) {
  return ForEachFactor(dims, [](Factor& f) { f.even = true; });
}

SignatureBuilder& SignatureBuilder::NonEmpty(const Dims& dims) {
  return ForEachFactor(dims, [](Factor& f) { f.nonempty = true; });
}

SignatureBuilder& SignatureBuilder::Independent(const Dims& dims) {
  return ForEachFactor(dims, [](Factor& f) { f.independent = true; });
}

SignatureBuilder& SignatureBuilder::Owe(const Dims& dims, ObligationKind kind) {
  return ForEachFactor(dims, [kind](Factor& f) { f.owes.insert(kind); });
}

SignatureBuilder& SignatureBuilder::LinearIn(absl::Span<const int> inputs,
                                             ReduceSet kinds) {
  const int group = static_cast<int>(signature_.linear_kinds.size());
  for (const int i : inputs) signature_.inputs[i].linear_groups.insert(group);
  signature_.linear_kinds.push_back(kinds);
  return *this;
}

SignatureBuilder& SignatureBuilder::LinearInAll(ReduceSet kinds) {
  const int group = static_cast<int>(signature_.linear_kinds.size());
  for (Operand& input : signature_.inputs) input.linear_groups.insert(group);
  signature_.linear_kinds.push_back(kinds);
  return *this;
}

SignatureBuilder& SignatureBuilder::Addend(int input) {
  signature_.inputs[input].addend = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::Follows(int input) {
  signature_.inputs[input].follows = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::ShapeOnly(int input) {
  signature_.inputs[input].shape_only = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::Detached(int input) {
  signature_.inputs[input].detached = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::AllOrNothing() {
  signature_.all_or_nothing = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::Random(bool is_random) {
  signature_.random = is_random;
  return *this;
}

SignatureBuilder& SignatureBuilder::Shaped(bool is_shaped) {
  shaped_ = is_shaped;
  return *this;
}

SignatureBuilder& SignatureBuilder::View() {
  signature_.is_view = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::Contracts(const Dims& points, int inputs) {
  signature_.arithmetic = Arithmetic::kContraction;
  signature_.points = points;
  signature_.flops_per_point = 2;
  for (int i = 0; i < inputs; ++i) signature_.inputs[i].multiplied = true;
  return *this;
}

SignatureBuilder& SignatureBuilder::Attends(const Dims& points,
                                            double visited) {
  signature_.arithmetic = Arithmetic::kAttention;
  signature_.points = points;
  signature_.flops_per_point = 4 * visited;
  return *this;
}

SignatureBuilder& SignatureBuilder::Exchanges(Exchange exchange) {
  signature_.exchanges.reserve(kUsualBuffers);
  signature_.exchanges.push_back(std::move(exchange));
  return *this;
}

SignatureBuilder& SignatureBuilder::Holds(KernelBuffer scratch) {
  signature_.scratch.reserve(kUsualBuffers);
  signature_.scratch.push_back(std::move(scratch));
  return *this;
}

void SignatureBuilder::ForbidUndeclaredCuts() {
  struct Use {
    const Operand* last = nullptr;
    int joint_outputs = 0;
    bool in_input = false;
    bool in_output = false;
  };
  // Spans, since each index into an InlinedVector asks where its data is.
  const absl::Span<Factor> factors = absl::MakeSpan(signature_.factors);
  absl::InlinedVector<Use, 16> storage(factors.size());
  const absl::Span<Use> uses = absl::MakeSpan(storage);
  const auto visit = [&](const Operand& operand, auto record) {
    for (const Dim dim : operand.dims) {
      for (const FactorId id : signature_.FactorsOf(dim)) {
        Use& use = uses[id];
        if (use.last == &operand) factors[id].role = Role::kWhole;
        use.last = &operand;
        record(use);
      }
    }
  };
  for (const Operand& input : signature_.inputs) {
    visit(input, [](Use& use) { use.in_input = true; });
  }
  int joint_outputs = 0;
  SmallSet<DType> joint_dtypes;
  for (const Operand& output : signature_.outputs) {
    const int joint = output.present && !output.separate ? 1 : 0;
    joint_outputs += joint;
    if (joint != 0) joint_dtypes.insert(output.dtype);
    visit(output, [joint](Use& use) {
      use.in_output = true;
      use.joint_outputs += joint;
    });
  }

  for (size_t id = 0; id < uses.size(); ++id) {
    Factor& factor = factors[id];
    if (shaped_) factor.owes.insert(ObligationKind::kLocalShape);
    bool safe =
        uses[id].in_input || factor.owes.contains(ObligationKind::kLocalShape);
    if (factor.reduce != Reduce::kNone) {
      for (const DType dtype : joint_dtypes) {
        safe = safe && CanHold(dtype, factor.reduce);
      }
    } else if (!factor.independent &&
               !factor.owes.contains(ObligationKind::kKernelCommunicates)) {
      safe =
          safe && uses[id].in_output && uses[id].joint_outputs == joint_outputs;
    }
    if (!safe) factor.role = Role::kWhole;
  }
}

absl::StatusOr<Signature> SignatureBuilder::Build() {
  RETURN_IF_ERROR(status_);
  for (int i = 0; i < call_.input_count(); ++i) {
    Operand& input = signature_.inputs[i];
    if (call_.Has(i) && !input.present) KeepWhole(Input(i));
    input.dtype = call_.DTypeOf(i);
    if (input.addend) {
      input.linear_groups = LinearGroups::Below(signature_.linear_kinds.size());
    }
  }
  RETURN_IF_ERROR(MatchGivenOutputs(call_, signature_));
  if (std::ssize(signature_.outputs) > kMaxOperands.value) {
    return PastLimit("outputs", signature_.outputs.size(), "tensors",
                     kMaxOperands);
  }
  for (size_t i = 0; i < signature_.outputs.size(); ++i) {
    const absl::Status status =
        CheckShape(signature_.ShapeOf(signature_.outputs[i].dims));
    if (!status.ok()) return Within(Indexed("outputs", i), status);
  }
  ForbidUndeclaredCuts();
  return std::move(signature_);
}

}  // namespace shardplan
