#include "client/cli/answer_text.h"

#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/notation.h"
#include "client/cli/rule_lookup.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {
namespace {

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
    default:
      return "see the server's documentation";
  }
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
  const v1::ProcessMesh& mesh = request.process_mesh();
  const Rule* found = FindRule(rules, request.op());
  const Rule& rule = found != nullptr ? *found : Rule::default_instance();
  // Only a reverse request asks anything of its outputs' placements.
  const bool reverse = request.direction() == v1::InferSpmdRequest::REVERSE;

  Table rows;
  AddRows("in", rule.inputs(), response.inputs(), request.inputs(),
          "must move from ", mesh, rows);
  AddRows("out", rule.outputs(), response.outputs(),
          reverse ? request.outputs() : Tensors(), "asked for ", mesh, rows);
  std::string text = absl::StrCat(
      Printable(request.op()), " on ", FormatMesh(mesh),
      reverse ? ", in reverse" : "", "\n", FormatTable(rows, "  "));
  for (const v1::Obligation& obligation : response.obligations()) {
    absl::StrAppend(&text, "  ", FormatObligation(obligation, mesh), "\n");
  }
  return text;
}

}  // namespace shardplan::cli
