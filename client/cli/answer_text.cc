#include "client/cli/answer_text.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/cli/notation.h"
#include "client/cli/quantity.h"
#include "client/cli/rule_lookup.h"
#include "client/cli/terminal.h"
#include "core/base/counted.h"

namespace shardplan::cli {
namespace {

using Step = v1::Reshard::Step;
using Tensors = google::protobuf::RepeatedPtrField<v1::TensorSpec>;

absl::string_view Instruction(v1::Obligation::Kind kind) {
  switch (kind) {
    case v1::Obligation::MASK_LOOKUP:
      return "subtract the shard's offset from each index and from "
             "padding_idx, and zero the "
             "results of those out of range";
    case v1::Obligation::DISTINCT_SEEDS:
      return "use different random streams for different shards, and the same "
             "for copies";
    case v1::Obligation::KERNEL_COMMUNICATES:
      return "the kernel runs its own collective";
    case v1::Obligation::GLOBAL_COUNT:
      return "divide by the global element count";
    case v1::Obligation::LOCAL_SHAPE:
      return "give the kernel local sizes in its attributes";
    case v1::Obligation::BALANCE_QUERIES:
      return "swap the second half of the queries with the mirror process, and "
             "their results back";
    case v1::Obligation::ROUTE_TOKENS:
      return "send each token to its experts by all-to-all, and the results "
             "back";
    default:
      return "see the server's documentation";
  }
}

// "ALL_GATHER over tp, then SLICE over dp".
std::string FormatSteps(const v1::Reshard& reshard,
                        const v1::ProcessMesh& mesh) {
  return absl::StrJoin(
      reshard.steps(), ", then ", [&](std::string* out, const Step& step) {
        absl::StrAppend(out, Step::Kind_Name(step.kind()), " over ",
                        FormatMeshDims(step.mesh_dims(), mesh));
      });
}

std::string FormatCost(const v1::Cost& cost) {
  if (cost.seconds() == 0 && cost.collectives() == 0) return "no time";
  const std::string total = FormatSeconds(cost.seconds());
  if (cost.collectives() == 0)
    return absl::StrCat(total, ", all in the kernel");
  return absl::StrCat(total, ", of which ",
                      FormatSeconds(cost.communication_seconds()), " to send ",
                      FormatBytes(cost.bytes_sent()), " in ",
                      Counted(cost.collectives(), "collective"));
}

// A row per tensor of `answered`, with `remark` where `asked` placed it
// otherwise.
void AddRows(absl::string_view side, const Operands& operands,
             const Tensors& answered, const Tensors& asked,
             absl::string_view remark, const v1::ProcessMesh& mesh,
             Table& rows) {
  const std::vector<std::string> names =
      OperandNames(operands, answered.size());
  for (int i = 0; i < answered.size(); ++i) {
    rows.push_back(
        {std::string{side}, names[i], FormatTensor(answered[i], mesh)});
    if (i < asked.size() && !asked[i].absent() &&
        FormatPlacement(asked[i], mesh) != FormatPlacement(answered[i], mesh)) {
      rows.back().push_back(absl::StrCat(remark, FormatTensor(asked[i], mesh)));
    }
  }
}

bool IsReverse(const v1::InferSpmdRequest& request) {
  return request.direction() == v1::InferSpmdRequest::REVERSE;
}

std::string FormatHeading(const v1::InferSpmdRequest& request) {
  return absl::StrCat(Printable(request.op()), " on ",
                      FormatMesh(request.process_mesh()),
                      IsReverse(request) ? ", in reverse" : "");
}

// `Answer` is a Strategy or an InferSpmdResponse.
template <typename Answer>
std::string FormatOperands(const v1::InferSpmdRequest& request,
                           const Answer& answer,
                           const v1::ListRulesResponse& rules) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  const Rule* found = FindRule(rules, request.op());
  const Rule& first = found != nullptr ? *found : Rule::default_instance();
  const Rule& rule =
      first.has_second_form() && answer.inputs_size() != first.inputs_size()
          ? first.second_form()
          : first;

  Table rows;
  AddRows("in", rule.inputs(), answer.inputs(), request.inputs(),
          "must move from ", mesh, rows);
  for (int i = 0; i < answer.reshards_size() && i < std::ssize(rows); ++i) {
    if (answer.reshards(i).steps().empty()) continue;
    absl::StrAppend(&rows[i].back(), ": ",
                    FormatSteps(answer.reshards(i), mesh));
  }
  // Only a reverse request asks anything of its outputs' placements.
  AddRows("out", rule.outputs(), answer.outputs(),
          IsReverse(request) ? request.outputs() : Tensors(), "asked for ",
          mesh, rows);
  std::string text = FormatTable(rows, "  ");
  for (const v1::Obligation& obligation : answer.obligations()) {
    absl::StrAppend(&text, "  ", FormatObligation(obligation, mesh), "\n");
  }
  return text;
}

std::string FormatChoice(const v1::InferSpmdRequest& request,
                         const v1::InferSpmdResponse& response,
                         const v1::ListRulesResponse& rules) {
  std::string text = FormatOperands(request, response, rules);
  if (!response.explanation().empty()) {
    text += "\n";
  } else if (response.has_cost()) {
    absl::StrAppend(&text, "  takes ", FormatCost(response.cost()), "\n");
  }
  for (const absl::string_view line :
       absl::StrSplit(response.explanation(), '\n', absl::SkipEmpty())) {
    absl::StrAppend(&text, "  ", Printable(line), "\n");
  }
  return text;
}

// "0 -> 1" for cuts that move from tensor dim 0 to 1.
std::string FormatTensorDims(const Step& step) {
  std::vector<int32_t> dims;
  if (step.has_gathered_dim()) dims.push_back(step.gathered_dim());
  if (step.has_scattered_dim()) dims.push_back(step.scattered_dim());
  return absl::StrJoin(dims, " -> ");
}

}  // namespace

std::string FormatObligation(const v1::Obligation& obligation,
                             const v1::ProcessMesh& mesh) {
  return absl::StrCat("owes ", v1::Obligation::Kind_Name(obligation.kind()),
                      obligation.mesh_dims().empty() ? "" : " over ",
                      FormatMeshDims(obligation.mesh_dims(), mesh), ": ",
                      Instruction(obligation.kind()));
}

std::string FormatAnswer(const v1::InferSpmdRequest& request,
                         const v1::InferSpmdResponse& response,
                         const v1::ListRulesResponse& rules) {
  return absl::StrCat(FormatHeading(request), "\n",
                      FormatChoice(request, response, rules));
}

std::string FormatStrategies(const v1::InferSpmdRequest& request,
                             const v1::ListStrategiesResponse& response,
                             const v1::ListRulesResponse& rules) {
  const int count = response.strategies_size();
  std::string text = absl::StrCat(
      FormatHeading(request), ": ", Counted(count, "strategy", "strategies"),
      response.truncated() ? ", and more that are no cheaper" : " in all",
      "\n");
  for (int i = 0; i < count; ++i) {
    const v1::Strategy& strategy = response.strategies(i);
    absl::StrAppend(&text, "\n", i + 1, ". ", FormatCost(strategy.cost()), "\n",
                    FormatOperands(request, strategy, rules));
  }
  if (response.has_chosen()) {
    const bool cheapest = request.policy() == v1::CHEAPEST;
    absl::StrAppend(&text, "\n", cheapest ? "CHEAPEST" : "PROPAGATE",
                    " answers\n",
                    FormatChoice(request, response.chosen(), rules));
  }
  return text;
}

std::string FormatReshard(const v1::PlanReshardRequest& request,
                          const v1::Reshard& reshard) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  const std::string heading = Printable(
      absl::StrCat(FormatTensor(request.tensor(), mesh), " to ",
                   FormatTensor(request.tensor(), request.target(), mesh),
                   " on ", FormatMesh(mesh)));
  if (reshard.steps().empty()) {
    return absl::StrCat(heading, "\n  nothing has to move\n");
  }
  Table rows = {{"step", "over", "tensor dim", "result", "sent", "time"}};
  for (const Step& step : reshard.steps()) {
    rows.push_back({Step::Kind_Name(step.kind()),
                    FormatMeshDims(step.mesh_dims(), mesh),
                    FormatTensorDims(step),
                    FormatTensor(request.tensor(), step.result(), mesh),
                    FormatBytes(step.cost().bytes_sent()),
                    FormatSeconds(step.cost().seconds())});
  }
  rows.push_back({"total", "", "", "", FormatBytes(reshard.cost().bytes_sent()),
                  FormatSeconds(reshard.cost().seconds())});
  return absl::StrCat(heading, "\n", FormatTable(std::move(rows), "  "));
}

}  // namespace shardplan::cli
