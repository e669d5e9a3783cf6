#include "core/job/model_counts.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "core/base/counted.h"
#include "core/base/status_macros.h"
#include "core/job/transformer_writer.h"
#include "core/plan/describe.h"
#include "core/program/check.h"

namespace shardplan {

absl::StatusOr<ModelCounts> CountModel(const Job& job,
                                       const RuleRegistry& rules,
                                       const Stop& stop) {
  Job plain = job;
  plain.model.eager_attention = false;
  // Then the experts' slots come out even.
  const Layout layout = {
      .micro_batch = std::max(static_cast<int>(job.model.experts.count), 1)};
  const Graph graph =
      TransformerWriter(plain, layout, LayoutMesh{}, /*groups=*/1).Write();
  RuleBook book(rules);
  ASSIGN_OR_RETURN(
      const Program program,
      CheckGraph(graph, book, PlacementText(), stop, std::nullopt));
  ModelCounts counts;
  for (const Graph::Input& input : graph.inputs) {
    if (!input.parameter) continue;
    counts.parameters =
        AddSizes(counts.parameters, ElementCount(input.tensor.shape));
  }
  for (int node = 0; node < program.forward_nodes; ++node) {
    const Signature& signature = program.OpOf(node).signature;
    double flops = signature.flops_per_point / layout.micro_batch /
                   static_cast<double>(job.sequence_length);
    for (const int64_t size : signature.ShapeOf(signature.points)) {
      flops *= static_cast<double>(size);
    }
    (signature.arithmetic == Arithmetic::kAttention
         ? counts.attention_flops_per_token
         : counts.matmul_flops_per_token) += flops;
  }
  counts.description = absl::StrCat(
      job.model.type, " with ", Counted(std::ssize(job.model.layers), "layer"),
      " and ", FormatCount(static_cast<double>(counts.parameters)),
      " parameters");
  return counts;
}

}  // namespace shardplan
