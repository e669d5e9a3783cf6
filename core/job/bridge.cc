#include "core/job/bridge.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job/accuracy.h"
#include "core/job/config_text.h"
#include "core/job/layout_mesh.h"

namespace shardplan {
namespace {

// A search on more mesh dims, beside that of the stages, may pass its limits.
constexpr int kMostSearchedDims = 3;

// The layout's own mesh if that can be searched. Otherwise the experts' two
// degrees become one, and then those of tensor and context parallelism.
LayoutMesh SearchedMesh(Layout layout) {
  const auto is_too_fine = [&layout] {
    return std::ssize(LayoutMesh::Of(layout).shape) >
           kMostSearchedDims + (layout.pipeline > 1 ? 1 : 0);
  };
  if (is_too_fine()) layout.expert *= std::exchange(layout.expert_tensor, 1);
  if (is_too_fine()) layout.tensor *= std::exchange(layout.context, 1);
  return LayoutMesh::Of(layout);
}

std::string MeshCode(const LayoutMesh& mesh) {
  const char* const end = mesh.shape.size() == 1 ? ",)" : ")";
  return absl::StrCat(
      "mesh = torch.distributed.init_device_mesh(\n    \"cuda\", (",
      absl::StrJoin(mesh.shape, ", "), end, ", mesh_dim_names=(\"",
      absl::StrJoin(mesh.dim_names, "\", \""), "\"", end, "\n)\n");
}

std::string ClusterCode(const Job& job) {
  std::string code = absl::StrCat(
      "hardware = {\n    \"device\": \"", job.device.name,
      "\",\n    \"devices_per_node\": ", job.device.devices_per_node,
      ",\n    \"memory_bytes\": ", job.device.memory_bytes, ",\n");
  const auto add_rate = [&code](absl::string_view of,
                                std::optional<double> rate) {
    if (!rate) return;
    absl::StrAppend(&code, "    \"", of, "_per_second\": ", Number(*rate),
                    ",\n");
  };
  add_rate("memory_bytes", job.hardware.memory_bytes_per_second);
  add_rate("flops", job.hardware.flops_per_second);
  add_rate("node_bytes", job.hardware.node_bytes_per_second);
  add_rate("network_bytes", job.hardware.network_bytes_per_second);
  return absl::StrCat(
      code, "}\ncluster = {\"hardware\": hardware, \"memory_bytes\": ",
      MemoryBudget(job), "}\n");
}

std::string PlanCode(const Job& job, const Layout& layout) {
  std::string code =
      "with torch.autocast(\"cuda\", torch.bfloat16):\n"
      "    plan = shardplan.torch.plan(\n"
      "        client, model, (), batch, mesh=mesh, training=True, "
      "cluster=cluster,\n";
  const auto add = [&code](const auto&... argument) {
    absl::StrAppend(&code, "        ", argument..., ",\n");
  };
  add("param_dtype=torch.bfloat16");
  add("reduce_dtype=torch.",
      job.trainer.gradient_dtype == DType::kBFloat16 ? "bfloat16" : "float32");
  add("microbatches=", job.Microbatches(layout));
  if (layout.pipeline > 1) {
    add("pipeline=shardplan.Pipeline(\"pp\", virtual_stages=",
        layout.virtual_stages, ")");
  }
  add("recompute=True");
  add("overlap=", job.trainer.overlap_data_parallel ? "True" : "False");
  return absl::StrCat(code, "    )\n");
}

}  // namespace

std::string BridgeConfig(const Job& job, const Layout& layout) {
  return absl::StrCat(
      Comment(absl::StrCat(
          "The PyTorch bridge chooses the placements, the stages' layers and "
          "what to recompute afresh, so its plan's time and memory may differ "
          "from these. `model` is yours, in float32, and `batch` holds its "
          "keyword arguments for ",
          job.global_batch, " sequences of ", job.sequence_length, " tokens.")),
      MeshCode(SearchedMesh(layout)), ClusterCode(job), PlanCode(job, layout),
      "model = shardplan.torch.parallelize(model, plan, mesh)\n",
      Comment(absl::StrCat(
          "Call the model on the whole batch, under the same autocast.",
          job.trainer.fused ? " The price assumes fused kernels, which "
                              "torch.compile(model) gives."
                            : "",
          job.trainer.overlap_tensor_parallel
              ? " The bridge does not overlap activations' collectives, as was "
                "priced."
              : "")));
}

}  // namespace shardplan
