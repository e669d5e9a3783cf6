#include "client/cli/plan_text.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/notation.h"
#include "client/cli/pipeline_text.h"
#include "client/cli/quantity.h"
#include "client/cli/summary_text.h"
#include "client/cli/terminal.h"
#include "core/base/counted.h"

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

std::string FormatStepTime(const v1::Cost& cost) {
  std::string text = absl::StrCat(
      FormatSeconds(cost.seconds()), ": ",
      FormatSeconds(cost.compute_seconds()), " in kernels, ",
      FormatSeconds(cost.communication_seconds()), " in collectives");
  if (cost.hidden_seconds() > 0) {
    absl::StrAppend(&text, " (", FormatSeconds(cost.hidden_seconds()),
                    " hidden)");
  }
  if (cost.idle_seconds() > 0) {
    absl::StrAppend(&text, ", ", FormatSeconds(cost.idle_seconds()), " idle");
  }
  return text;
}

int64_t CountBackwardNodes(const Plan& plan) {
  int64_t count = absl::c_count_if(plan.nodes(), [](const Plan::Node& node) {
    return node.role() != Plan::FORWARD;
  });
  for (const auto& stage : plan.pipeline().stages()) {
    count += CountBackwardNodes(stage.plan());
  }
  return count;
}

std::string FormatSummary(const v1::PlanGraphRequest& request,
                          const Plan& plan) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  const int64_t budget = BudgetBytes(request, plan);
  Table rows = {{"step time", FormatStepTime(plan.cost())},
                {"peak memory",
                 absl::StrCat(FormatBytes(plan.peak_memory_bytes()),
                              budget == 0 || budget == INT64_MAX
                                  ? ", with no budget"
                                  : absl::StrCat(" of ", FormatBytes(budget)))},
                {"gap", FormatGap(plan)},
                {"fingerprint", plan.fingerprint()}};
  if (plan.has_description()) {
    rows.push_back({"model", plan.description().model()});
    rows.push_back({"hardware", plan.description().hardware()});
  }
  if (plan.microbatches() > 1) {
    rows.push_back({"microbatches", absl::StrCat(plan.microbatches())});
  }
  if (plan.has_pipeline()) {
    const Plan::Pipeline& pipeline = plan.pipeline();
    rows.push_back(
        {"pipeline",
         absl::StrCat(Counted(pipeline.stages_size(), "stage"),
                      " along mesh dim ",
                      FormatMeshDims({pipeline.mesh_dim()}, mesh), ", with ",
                      Counted(pipeline.chunks_size(), "chunk"))});
    rows.push_back({"bubble", absl::StrFormat("%.1f%% of the step",
                                              100 * pipeline.bubble())});
  }
  return absl::StrCat(
      request.has_training() ? "Training step" : "Forward pass", " on ",
      FormatMesh(mesh), ": ", Counted(request.graph().nodes_size(), "node"),
      request.has_training()
          ? absl::StrCat(", and ", CountBackwardNodes(plan), " backward")
          : "",
      "\n", FormatTable(std::move(rows), "  "),
      plan.gap_missed() ? "The requested gap was missed. The plan is valid, "
                          "but a quicker one "
                          "may exist.\n"
                        : "");
}

std::string FormatParallelism(const Plan& plan, const v1::ProcessMesh& mesh) {
  std::string text;
  int32_t dim = 0;
  for (const std::string& sentence : plan.description().parallelism()) {
    text += FormatParagraph(
        absl::StrCat(FormatMeshDims({dim++}, mesh), ": ", sentence));
  }
  return Section("Parallelism by mesh dim", text);
}

// Below, `of` follows a heading: it is empty, or as in " of stage 3".

std::string FormatTime(const v1::PlanSummary::Time& time,
                       absl::string_view of) {
  Table rows = {{"spent on", "sent", "time"}};
  for (const auto& [name, cost] : TimeByKind(time)) {
    rows.push_back(
        {name, FormatBytes(cost.bytes_sent()), FormatSeconds(cost.seconds())});
  }
  return rows.size() == 1 ? ""
                          : absl::StrCat("\nTime", of, "\n",
                                         FormatTable(std::move(rows), "  "));
}

std::string FormatReplays(const Plan& plan, absl::string_view of) {
  if (plan.summary().replays().empty()) return "";
  Table rows = {{"op", "count", "time"}};
  for (const auto& replays : plan.summary().replays()) {
    rows.push_back({replays.op(), absl::StrCat(replays.count()),
                    FormatSeconds(replays.cost().seconds())});
  }
  return absl::StrCat("\nRecomputed ops", of, "\n",
                      FormatTable(std::move(rows), "  "));
}

std::string FormatMemory(const Plan& plan, absl::string_view of) {
  const v1::PlanSummary::Memory& memory = plan.summary().memory();
  Table rows;
  for (const auto& [name, bytes] : MemoryByKind(memory)) {
    if (bytes > 0) rows.push_back({name, FormatBytes(bytes)});
  }
  std::string title = absl::StrCat("Memory", of, " at its peak");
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

// `stage_dim` matters only if the plan is a stage's.
std::string FormatTraffic(const Plan& plan, const v1::ProcessMesh& mesh,
                          int32_t stage_dim) {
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
  if (const v1::Cost& sends = plan.summary().time().sends();
      sends.collectives() > 0) {
    rows.push_back({"between stages", FormatMeshDims({stage_dim}, mesh),
                    absl::StrCat(sends.collectives()),
                    FormatBytes(sends.bytes_sent()),
                    FormatSeconds(sends.seconds())});
  }
  rows.push_back({"total", FormatMeshDims({}, mesh),
                  absl::StrCat(plan.cost().collectives()),
                  FormatBytes(plan.cost().bytes_sent()),
                  FormatSeconds(plan.cost().communication_seconds())});
  return FormatTable(std::move(rows), "  ");
}

std::string FormatLayers(const Plan& plan, absl::string_view of) {
  Table rows = {{"scope", "count", "sent by each", "time of each"}};
  for (const auto& group : plan.summary().section_groups()) {
    if (group.name().empty()) continue;
    const v1::Cost& each = group.sections(0).cost();
    rows.push_back({group.name(), absl::StrCat(group.sections_size()),
                    FormatBytes(each.bytes_sent()),
                    FormatSeconds(each.seconds())});
  }
  return rows.size() <= 2 ? ""
                          : absl::StrCat("\nLayers", of, "\n",
                                         FormatTable(std::move(rows), "  "));
}

// The table of the parameters, or that of the other inputs.
std::string FormatInputs(const Plan& plan, bool parameters,
                         const v1::ProcessMesh& mesh, absl::string_view of) {
  const auto append = [&](std::string* out, const v1::TensorSpec& spec) {
    const std::string placement = FormatPlacement(spec, mesh);
    // Only a scalar that is not partial has no text.
    absl::StrAppend(
        out, placement.empty() ? "[]" : absl::StripAsciiWhitespace(placement));
  };
  const bool has_levels =
      parameters &&
      absl::c_any_of(plan.summary().input_groups(),
                     [](const auto& group) { return group.has_zero_level(); });
  Table rows = {{"name", "count", "stored as", ""}};
  if (has_levels) rows[0].insert(rows[0].end() - 1, "ZeRO");
  for (const auto& group : plan.summary().input_groups()) {
    const v1::Graph::Input& input = plan.inputs(group.input());
    if (input.parameter() != parameters) continue;
    if (!group.read_as().empty()) rows[0].back() = "used as";
    rows.push_back({group.names(), absl::StrCat(group.count()),
                    absl::StrCat(FormatTensor(input.tensor(), mesh),
                                 input.frozen() ? ", frozen" : ""),
                    absl::StrJoin(group.read_as(), " and ", append)});
    if (!has_levels) continue;
    rows.back().insert(
        rows.back().end() - 1,
        group.has_zero_level() ? absl::StrCat(group.zero_level()) : "");
  }
  if (rows.size() == 1) return "";
  return absl::StrCat(parameters ? "\nParameters" : "\nInputs", of, "\n",
                      FormatTable(std::move(rows), "  "));
}

// A plan whose details are shown, and the words that tell which one it is.
struct Shown {
  const Plan& plan;
  std::string of;
};

// The first stage of the greatest `size`, or without stages the plan itself.
Shown Greatest(const Plan& plan, double (*size)(const Plan&)) {
  const auto& stages = plan.pipeline().stages();
  if (stages.empty()) return {.plan = plan, .of = ""};
  const auto stage =
      absl::c_max_element(stages, [&](const auto& a, const auto& b) {
        return size(a.plan()) < size(b.plan());
      });
  return {.plan = stage->plan(),
          .of = absl::StrCat(" of stage ", stage - stages.begin())};
}

}  // namespace

int64_t BudgetBytes(const v1::PlanGraphRequest& request, const Plan& plan) {
  return plan.memory_budget_bytes() > 0 ? plan.memory_budget_bytes()
                                        : request.cluster().memory_bytes();
}

std::string FormatPlan(const v1::PlanGraphRequest& request, const Plan& plan) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  const auto [busiest, of] =
      Greatest(plan, [](const Plan& stage) { return stage.cost().seconds(); });
  const Shown fullest = Greatest(plan, [](const Plan& stage) {
    return static_cast<double>(stage.peak_memory_bytes());
  });
  return absl::StrCat(
      FormatSummary(request, plan), FormatParallelism(plan, mesh),
      plan.has_pipeline() ? FormatPipeline(plan.pipeline(), mesh) : "",
      FormatTime(busiest.summary().time(), of), FormatReplays(busiest, of),
      FormatMemory(fullest.plan, fullest.of), "\nTraffic", of, "\n",
      FormatTraffic(busiest, mesh, plan.pipeline().mesh_dim()),
      FormatLayers(busiest, of),
      FormatInputs(busiest, /*parameters=*/false, mesh, of),
      FormatInputs(busiest, /*parameters=*/true, mesh, of));
}

}  // namespace shardplan::cli
