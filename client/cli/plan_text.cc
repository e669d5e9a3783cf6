#include "client/cli/plan_text.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {
namespace {

using Plan = v1::PlanGraphResponse;

std::string FormatGap(const Plan& plan) {
  if (!plan.has_lower_bound_seconds()) return "not known: nothing was searched";
  const double seconds = plan.cost().seconds();
  const double bound = plan.lower_bound_seconds();
  if (bound <= 0 && seconds > 0) return "not known: the lower bound is 0";
  // It is a promise, so all but the noise of summing doubles is rounded up.
  const double gap = seconds > bound ? seconds / bound - 1 : 0;
  const double percent = std::max(0.0, std::ceil(gap * 1e4 - 1e-4)) / 100;
  return absl::StrFormat("%.2f%% above the lower bound of %s", percent,
                         FormatSeconds(bound));
}

std::string FormatSummary(const v1::PlanGraphRequest& request,
                          const Plan& plan) {
  const v1::Cost& cost = plan.cost();
  const int64_t budget = request.cluster().memory_bytes();
  const int forward = request.graph().nodes_size();
  const Table rows = {
      {"step time",
       absl::StrCat(FormatSeconds(cost.seconds()), ": ",
                    FormatSeconds(cost.compute_seconds()), " in kernels, ",
                    FormatSeconds(cost.communication_seconds()),
                    " in collectives")},
      {"peak memory",
       absl::StrCat(FormatBytes(plan.peak_memory_bytes()),
                    budget == 0 ? ", with no budget"
                                : absl::StrCat(" of ", FormatBytes(budget)))},
      {"gap", FormatGap(plan)},
      {"fingerprint", plan.fingerprint()}};
  return absl::StrCat(
      request.has_training() ? "Training step" : "Forward pass", " on ",
      FormatMesh(request.process_mesh()), ": ", Counted(forward, "node"),
      request.has_training()
          ? absl::StrCat(", and ", plan.nodes_size() - forward, " backward")
          : "",
      "\n", FormatTable(rows, "  "));
}

std::string FormatTime(const v1::PlanSummary::Time& time) {
  Table rows = {{"spent on", "sent", "time"}};
  for (const auto& [name, cost] :
       {std::pair("forward kernels", time.forward()),
        {"backward kernels", time.backward()},
        {"resharding weights", time.weights()},
        {"resharding gradients", time.gradients()},
        {"resharding activations", time.activations()}}) {
    if (cost.seconds() == 0) continue;
    rows.push_back(
        {name, FormatBytes(cost.bytes_sent()), FormatSeconds(cost.seconds())});
  }
  return rows.size() == 1 ? ""
                          : "\nTime\n" + FormatTable(std::move(rows), "  ");
}

std::string FormatMemory(const Plan& plan) {
  const v1::PlanSummary::Memory& memory = plan.summary().memory();
  Table rows;
  for (const auto& [name, bytes] :
       {std::pair("weights", memory.weights_bytes()),
        {"gradients", memory.gradients_bytes()},
        {"optimizer state", memory.optimizer_state_bytes()},
        {"activations", memory.activations_bytes()},
        {"copies", memory.copies_bytes()}}) {
    if (bytes > 0) rows.push_back({name, FormatBytes(bytes)});
  }
  std::string title = "Memory at its peak";
  if (memory.has_node()) {
    const Plan::Node& node = plan.nodes(memory.node());
    const Plan::Node& served =
        node.has_backward_of() ? plan.nodes(node.backward_of()) : node;
    absl::StrAppend(&title, ", at node ", memory.node(), ": ", node.node().op(),
                    served.node().scope().empty() ? "" : " in ",
                    served.node().scope());
  }
  return absl::StrCat("\n", FormatTable({{title}}),
                      FormatTable(std::move(rows), "  "));
}

std::string FormatTraffic(const Plan& plan, const v1::ProcessMesh& mesh) {
  if (plan.cost().collectives() == 0) return "  no collectives\n";
  Table rows = {{"collective", "over", "calls", "sent", "time"}};
  for (const v1::PlanSummary::Traffic& traffic : plan.summary().traffic()) {
    rows.push_back({traffic.op().empty()
                        ? v1::Reshard::Step::Kind_Name(traffic.kind())
                        : "inside " + traffic.op(),
                    FormatMeshDims(traffic.mesh_dims(), mesh),
                    absl::StrCat(traffic.cost().collectives()),
                    FormatBytes(traffic.cost().bytes_sent()),
                    FormatSeconds(traffic.cost().seconds())});
  }
  rows.push_back({"total", FormatMeshDims({}, mesh),
                  absl::StrCat(plan.cost().collectives()),
                  FormatBytes(plan.cost().bytes_sent()),
                  FormatSeconds(plan.cost().communication_seconds())});
  return FormatTable(std::move(rows), "  ");
}

std::string FormatLayers(const Plan& plan) {
  Table rows = {{"scope", "count", "sent by each", "time of each"}};
  for (const auto& group : plan.summary().section_groups()) {
    if (group.name().empty()) continue;
    const v1::Cost& each = group.sections(0).cost();
    rows.push_back({group.name(), absl::StrCat(group.sections_size()),
                    FormatBytes(each.bytes_sent()),
                    FormatSeconds(each.seconds())});
  }
  return rows.size() <= 2 ? ""
                          : "\nLayers\n" + FormatTable(std::move(rows), "  ");
}

// The table of the parameters, or that of the other inputs.
std::string FormatInputs(const Plan& plan, bool parameters,
                         const v1::ProcessMesh& mesh) {
  const auto append = [&](std::string* out, const v1::TensorSpec& spec) {
    const std::string placement = FormatPlacement(spec, mesh);
    // Only a scalar that is not partial has no text.
    absl::StrAppend(
        out, placement.empty() ? "[]" : absl::StripAsciiWhitespace(placement));
  };
  Table rows = {{"name", "count", "stored as", ""}};
  for (const auto& group : plan.summary().input_groups()) {
    const v1::Graph::Input& input = plan.inputs(group.input());
    if (input.parameter() != parameters) continue;
    if (!group.read_as().empty()) rows[0].back() = "used as";
    rows.push_back({group.names(), absl::StrCat(group.count()),
                    absl::StrCat(FormatTensor(input.tensor(), mesh),
                                 input.frozen() ? ", frozen" : ""),
                    absl::StrJoin(group.read_as(), " and ", append)});
  }
  if (rows.size() == 1) return "";
  return absl::StrCat(parameters ? "\nParameters\n" : "\nInputs\n",
                      FormatTable(std::move(rows), "  "));
}

}  // namespace

std::string FormatPlan(const v1::PlanGraphRequest& request, const Plan& plan) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  return absl::StrCat(
      FormatSummary(request, plan), FormatTime(plan.summary().time()),
      FormatMemory(plan), "\nTraffic\n", FormatTraffic(plan, mesh),
      FormatLayers(plan), FormatInputs(plan, /*parameters=*/false, mesh),
      FormatInputs(plan, /*parameters=*/true, mesh));
}

}  // namespace shardplan::cli
