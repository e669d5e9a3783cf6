#include "core/cost/kernel_cost.h"

#include <algorithm>
#include <cmath>

#include "core/base/errors.h"
#include "core/cost/efficiency.h"
#include "core/placement/local.h"

namespace shardplan {
namespace {

// The sizes of a signature's tensors on the mesh's first process.
class LocalSizes {
 public:
  LocalSizes(const Signature& signature, const FactorCuts& cuts,
             const ProcessMesh& mesh)
      : signature_(signature), cuts_(cuts), mesh_(mesh) {}

  double Elements(const Dims& dims) const {
    double elements = 1;
    for (const Dim dim : dims) {
      elements *= static_cast<double>(
          LocalSize(mesh_, SizeOf(dim), CutsOf(signature_, cuts_, dim)));
    }
    return elements;
  }

  // What the kernel reads or writes of `operand`.
  double Bytes(const Operand& operand) const {
    if (!operand.present || operand.shape_only) return 0;
    return Elements(operand.dims) * ByteSize(operand.dtype);
  }

  double Bytes(const KernelBuffer& buffer) const {
    return std::ceil(Elements(buffer.dims) * buffer.times) *
           ByteSize(buffer.dtype);
  }

 private:
  // The operands' sizes are known. A dim that only the arithmetic loops over
  // has what those have settled of its factors.
  int64_t SizeOf(Dim dim) const {
    int64_t size = signature_.SizeOf(dim);
    if (size != kUnknownSize) return size;
    size = 1;
    for (const FactorId id : signature_.FactorsOf(dim)) {
      size = MultiplySizes(size, signature_.factors[id].size);
    }
    return size == kUnknownSize ? 1 : size;
  }

  const Signature& signature_;
  const FactorCuts& cuts_;
  const ProcessMesh& mesh_;
};

double FlopsPerPoint(const Signature& signature) {
  if (!signature.is_gradient) return signature.flops_per_point;
  // Each of attention's two products has two gradients.
  if (signature.arithmetic == Arithmetic::kAttention) {
    return 2 * signature.flops_per_point;
  }
  double flops = 0;
  for (const Operand& gradient : signature.outputs) {
    if (gradient.present && gradient.multiplied) {
      flops += signature.flops_per_point;
    }
  }
  return flops;
}

bool IsUsed(const KernelBuffer& buffer, const Signature& signature,
            const FactorCuts& cuts) {
  return (buffer.pass == KernelPass::kBackward) == signature.is_gradient &&
         (!buffer.owed || !OwedAlong(signature, cuts, *buffer.owed).empty());
}

static_assert(static_cast<int>(Exchange::Kind::kAllReduce) ==
                  static_cast<int>(StepKind::kAllReduce) &&
              static_cast<int>(Exchange::Kind::kPermute) ==
                  static_cast<int>(StepKind::kPermute));

}  // namespace

std::vector<SizedExchange> ExchangesOf(const Signature& signature,
                                       const FactorCuts& cuts,
                                       const ProcessMesh& mesh) {
  const LocalSizes local(signature, cuts, mesh);
  std::vector<SizedExchange> sized;
  for (const auto& [kind, what, sent, output] : signature.exchanges) {
    if (!sent.owed || !IsUsed(sent, signature, cuts) ||
        (output && !signature.outputs[*output].present)) {
      continue;
    }
    sized.push_back({*sent.owed, OwedAlong(signature, cuts, *sent.owed),
                     static_cast<StepKind>(kind), what, local.Bytes(sent)});
  }
  return sized;
}

Cost ExchangeCost(const SizedExchange& exchange, const ProcessMesh& mesh,
                  const Cluster& cluster) {
  return cluster.GroupOf(mesh, exchange.mesh_dims)
      .StepCost(exchange.kind, exchange.local_bytes);
}

absl::Status CheckPriceable(const Signature& signature,
                            absl::Span<const TensorSpec> given) {
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].absent) continue;
    const absl::Status status = CheckSizesKnown(given[i].shape);
    if (!status.ok()) return Within(Indexed("inputs", i), status);
  }
  for (size_t i = 0; i < signature.outputs.size(); ++i) {
    const Operand& output = signature.outputs[i];
    if (!output.present) continue;
    const absl::Status status = CheckSizesKnown(signature.ShapeOf(output.dims));
    if (status.ok()) continue;
    return Invalid(Within(Indexed("outputs", i), status).message(),
                   "; the inputs leave it open, so state this shape too");
  }
  return absl::OkStatus();
}

double ScratchBytes(const Signature& signature, const FactorCuts& cuts,
                    const ProcessMesh& mesh) {
  const LocalSizes local(signature, cuts, mesh);
  double bytes = 0;
  for (const KernelBuffer& buffer : signature.scratch) {
    if (IsUsed(buffer, signature, cuts)) bytes += local.Bytes(buffer);
  }
  // A swap holds what goes and what comes.
  for (const SizedExchange& exchange : ExchangesOf(signature, cuts, mesh)) {
    if (exchange.kind == StepKind::kPermute) bytes += 2 * exchange.local_bytes;
  }
  return bytes;
}

Cost KernelCost(const Signature& signature, const FactorCuts& cuts,
                const ProcessMesh& mesh, const Cluster& cluster) {
  if (signature.is_view) return {};
  const LocalSizes local(signature, cuts, mesh);
  double bytes = 0;
  for (const Operand& input : signature.inputs) {
    bytes += input.passes * local.Bytes(input);
  }
  for (const Operand& output : signature.outputs) {
    bytes += output.passes * local.Bytes(output);
  }
  const double flops =
      FlopsPerPoint(signature) * local.Elements(signature.points);
  Cost cost;
  for (const SizedExchange& exchange : ExchangesOf(signature, cuts, mesh)) {
    cost += ExchangeCost(exchange, mesh, cluster);
  }
  cost.compute_seconds = KernelSeconds(signature, flops, bytes, cluster);
  return cost;
}

}  // namespace shardplan
