#include "client/cli/plan_text.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/folding.h"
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

// The plan's collectives, summed by kind and mesh dims.
class Traffic {
 public:
  explicit Traffic(const Plan& plan) {
    for (const Plan::Node& node : plan.nodes()) {
      for (const v1::Reshard& reshard : node.strategy().reshards())
        Add(reshard);
      for (const v1::Obligation& owed : node.strategy().obligations()) {
        if (owed.cost().collectives() == 0) continue;
        Add(absl::StrCat("inside ", node.node().op()), owed.mesh_dims(),
            owed.cost());
      }
    }
    for (const Plan::Output& output : plan.outputs()) Add(output.reshard());
  }

  // Slowest first.
  std::string Format(const v1::ProcessMesh& mesh) const {
    if (sums_.empty()) return "  no collectives\n";
    std::vector<std::pair<Key, Sum>> sorted(sums_.begin(), sums_.end());
    absl::c_stable_sort(sorted, [](const auto& a, const auto& b) {
      return a.second.seconds > b.second.seconds;
    });
    sorted.push_back({{"total", {}}, total_});
    Table rows = {{"collective", "over", "calls", "sent", "time"}};
    for (const auto& [key, sum] : sorted) {
      rows.push_back({key.first, FormatMeshDims(key.second, mesh),
                      absl::StrCat(sum.calls), FormatBytes(sum.bytes),
                      FormatSeconds(sum.seconds)});
    }
    return FormatTable(std::move(rows), "  ");
  }

 private:
  using Key = std::pair<std::string, std::vector<int32_t>>;
  struct Sum {
    int64_t calls = 0;
    double bytes = 0;
    double seconds = 0;
  };

  void Add(const v1::Reshard& reshard) {
    for (const v1::Reshard::Step& step : reshard.steps()) {
      if (step.cost().collectives() == 0) continue;
      Add(v1::Reshard::Step::Kind_Name(step.kind()), step.mesh_dims(),
          step.cost());
    }
  }

  void Add(const std::string& name, absl::Span<const int32_t> mesh_dims,
           const v1::Cost& cost) {
    Key key = {name, {mesh_dims.begin(), mesh_dims.end()}};
    absl::c_sort(key.second);
    for (Sum* sum : {&sums_[key], &total_}) {
      sum->calls += cost.collectives();
      sum->bytes += cost.bytes_sent();
      sum->seconds += cost.seconds();
    }
  }

  std::map<Key, Sum> sums_;
  Sum total_;
};

// By input: the distinct placements in which kernels read it, in order.
using Uses = absl::flat_hash_map<absl::string_view, std::vector<std::string>>;

Uses FindUses(const Plan& plan, const v1::ProcessMesh& mesh) {
  Uses uses;
  for (const v1::Graph::Input& input : plan.inputs()) uses[input.name()];
  for (const Plan::Node& node : plan.nodes()) {
    const v1::Strategy& strategy = node.strategy();
    const int operands =
        std::min({node.node().inputs_size(), strategy.inputs_size(),
                  strategy.reshards_size()});
    for (int i = 0; i < operands; ++i) {
      const auto found = uses.find(node.node().inputs(i));
      if (found == uses.end() || strategy.reshards(i).shape_only()) continue;
      std::string placement = FormatPlacement(strategy.inputs(i), mesh);
      if (!absl::c_linear_search(found->second, placement)) {
        found->second.push_back(std::move(placement));
      }
    }
  }
  return uses;
}

// Everything that a row says about an input, but its name.
std::pair<std::string, std::string> Describe(
    const v1::Graph::Input& input, const std::vector<std::string>& uses,
    const v1::ProcessMesh& mesh) {
  const bool moves =
      uses.size() > 1 ||
      (uses.size() == 1 && uses[0] != FormatPlacement(input.tensor(), mesh));
  const auto append = [](std::string* out, absl::string_view placement) {
    // Only a scalar that is not partial has no text.
    absl::StrAppend(
        out, placement.empty() ? "[]" : absl::StripAsciiWhitespace(placement));
  };
  return {absl::StrCat(FormatTensor(input.tensor(), mesh),
                       input.frozen() ? ", frozen" : ""),
          moves ? absl::StrJoin(uses, " and ", append) : ""};
}

// The table of the parameters, or that of the other inputs.
std::string FormatInputs(const Plan& plan, bool parameters, const Uses& uses,
                         const v1::ProcessMesh& mesh) {
  std::map<std::pair<std::string, std::string>, int> kinds;
  std::vector<const std::pair<std::string, std::string>*> descriptions;
  std::vector<Named> names;
  bool any_moves = false;
  for (const v1::Graph::Input& input : plan.inputs()) {
    if (input.parameter() != parameters) continue;
    const auto [kind, added] = kinds.try_emplace(
        Describe(input, uses.at(input.name()), mesh), kinds.size());
    if (added) descriptions.push_back(&kind->first);
    any_moves |= !kind->first.second.empty();
    names.push_back({input.name(), kind->second});
  }
  if (names.empty()) return "";
  Table rows = {{"name", "count", "stored as", any_moves ? "used as" : ""}};
  for (const Folded& folded : FoldNames(names)) {
    const auto& [stored, used] = *descriptions[folded.kind];
    rows.push_back({folded.pattern, absl::StrCat(folded.count), stored, used});
  }
  return absl::StrCat(parameters ? "\nParameters\n" : "\nInputs\n",
                      FormatTable(std::move(rows), "  "));
}

}  // namespace

std::string FormatPlan(const v1::PlanGraphRequest& request, const Plan& plan) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  const Uses uses = FindUses(plan, mesh);
  return absl::StrCat(FormatSummary(request, plan), "\nTraffic\n",
                      Traffic(plan).Format(mesh),
                      FormatInputs(plan, /*parameters=*/false, uses, mesh),
                      FormatInputs(plan, /*parameters=*/true, uses, mesh));
}

}  // namespace shardplan::cli
