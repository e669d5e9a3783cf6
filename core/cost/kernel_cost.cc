#include "core/cost/kernel_cost.h"

#include <algorithm>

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
  if (signature.arithmetic == Arithmetic::kNone) return 0;
  if (signature.arithmetic == Arithmetic::kAttention) {
    return signature.is_gradient ? 8 : 4;
  }
  if (!signature.is_gradient) return 2;
  double flops = 0;
  for (const Operand& gradient : signature.outputs) {
    if (gradient.present && gradient.multiplied) flops += 2;
  }
  return flops;
}

}  // namespace

Cost ExchangeCost(const Signature& signature, const FactorCuts& cuts,
                  const ProcessMesh& mesh, const Cluster& cluster) {
  constexpr int kExchanges = 3;
  if (signature.is_gradient) return {};
  MeshDimSet mesh_dims;
  for (size_t id = 0; id < cuts.size(); ++id) {
    if (signature.factors[id].owes.contains(
            ObligationKind::kKernelCommunicates)) {
      mesh_dims |= cuts[id].ToSet();
    }
  }
  if (mesh_dims.empty()) return {};
  const ProcessGroup group = cluster.GroupOf(mesh, mesh_dims);
  const LocalSizes local(signature, cuts, mesh);
  Cost cost;
  for (const Operand& output : signature.outputs) {
    MeshDimSet own;
    for (const Dim dim : output.dims) {
      own |= CutsOf(signature, cuts, dim).ToSet();
    }
    if (!output.present || !(own & mesh_dims).empty()) continue;
    for (int i = 0; i < kExchanges; ++i) {
      cost += group.StepCost(StepKind::kAllReduce, local.Bytes(output));
    }
  }
  return cost;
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
  for (const Operand& buffer : signature.scratch) bytes += local.Bytes(buffer);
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
  Cost cost = ExchangeCost(signature, cuts, mesh, cluster);
  cost.compute_seconds = KernelSeconds(signature, flops, bytes, cluster);
  return cost;
}

}  // namespace shardplan
