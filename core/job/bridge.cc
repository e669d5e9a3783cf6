#include "core/job/bridge.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/job/accuracy.h"
#include "core/job/config_text.h"

namespace shardplan {
namespace {

// What the layout has and the bridge's runtime does not.
std::vector<absl::string_view> Lacking(const Job& job, const Layout& layout) {
  std::vector<absl::string_view> lacking;
  if (job.Microbatches(layout) > 1) lacking.emplace_back("microbatches");
  if (layout.pipeline > 1) lacking.emplace_back("pipelines");
  if (layout.recompute != LayerRecompute::kNone) {
    lacking.emplace_back("recomputation");
  }
  if (layout.context > 1) lacking.emplace_back("context parallelism");
  if (layout.expert > 1) lacking.emplace_back("expert parallelism");
  return lacking;
}

}  // namespace

bool BridgeCanRun(const Job& job, const Layout& layout) {
  return Lacking(job, layout).empty();
}

std::string BridgeConfig(const Job& job, const Layout& layout) {
  if (const auto lacking = Lacking(job, layout); !lacking.empty()) {
    return Comment(absl::StrCat(
        "PlanGraph plans this layout, and with_requests gives the request. The "
        "PyTorch bridge cannot run it yet, because it lacks these: ",
        absl::StrJoin(lacking, ", "), "."));
  }
  return absl::StrCat(
      Comment(absl::StrCat(
          "The PyTorch bridge places every tensor on this layout's mesh "
          "afresh, so its plan's time and memory may differ from these. "
          "`model` is yours, and `batch` holds its keyword arguments for ",
          job.global_batch, " sequences of ", job.sequence_length, " tokens.")),
      "mesh = torch.distributed.init_device_mesh(\"cuda\", (", layout.data,
      ", ", layout.tensor, "), mesh_dim_names=(\"dp\", \"tp\"))\n",
      "hardware = {\"device\": \"", job.device.name,
      "\", \"devices_per_node\": ", job.device.devices_per_node,
      ", \"memory_bytes\": ", job.device.memory_bytes,
      "}\n"
      "cluster = {\"hardware\": hardware, \"memory_bytes\": ",
      MemoryBudget(job),
      "}\n"
      "plan = shardplan.torch.plan(\n"
      "    client, model, (), batch, mesh=mesh, training=True, "
      "cluster=cluster\n)\n"
      "model = shardplan.torch.parallelize(model, plan, mesh)\n");
}

}  // namespace shardplan
