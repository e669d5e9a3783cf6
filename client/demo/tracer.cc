#include "client/demo/tracer.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/answer_text.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "core/base/status_macros.h"

namespace shardplan::demo {
namespace {

// An all-reduce resolves the partials and leaves the cuts alone.
std::string NameMove(v1::TensorSpec from, const v1::TensorSpec& to,
                     const v1::ProcessMesh& mesh) {
  std::vector<int32_t> mesh_dims;
  for (const auto& partial : from.dist_attr().partial()) {
    mesh_dims.push_back(partial.mesh_dim());
  }
  from.mutable_dist_attr()->clear_partial();
  if (cli::FormatPlacement(from, mesh) != cli::FormatPlacement(to, mesh)) {
    return "RESHARD";
  }
  return absl::StrCat("ALL-REDUCE over ", cli::FormatMeshDims(mesh_dims, mesh));
}

}  // namespace

absl::Status Tracer::Run(const Operation& operation) {
  if (!operation.op.empty()) return Apply(operation);
  ASSIGN_OR_RETURN(const v1::TensorSpec tensor,
                   cli::ParseTensor(operation.given, mesh_));
  return Record(operation.name, tensor, "given");
}

absl::Status Tracer::Apply(const Operation& operation) {
  v1::InferSpmdRequest request;
  request.set_op(operation.op);
  *request.mutable_process_mesh() = mesh_;
  for (const std::string& input : operation.inputs) {
    *request.add_inputs() = tensors_.at(input);
  }
  RETURN_IF_ERROR(cli::ParseJson(
      operation.attrs_json, [](size_t) { return "attrs"; },
      *request.mutable_attrs()));
  ASSIGN_OR_RETURN(const v1::InferSpmdResponse answer,
                   client_.InferSpmd(request));

  // A moved tensor stays moved, so later readers do not pay again.
  for (int i = 0; i < request.inputs_size(); ++i) {
    const v1::TensorSpec& held = request.inputs(i);
    const v1::TensorSpec& needed = answer.inputs(i);
    if (cli::FormatPlacement(held, mesh_) ==
        cli::FormatPlacement(needed, mesh_)) {
      continue;
    }
    const std::string move = NameMove(held, needed, mesh_);
    moves_[move].push_back(operation.inputs[i]);
    RETURN_IF_ERROR(Record(operation.inputs[i], needed,
                           absl::StrCat(move, ", for ", operation.op)));
  }
  for (const v1::Obligation& obligation : answer.obligations()) {
    obligations_[cli::FormatObligation(obligation, mesh_)].push_back(
        operation.name);
  }
  return Record(operation.name, answer.outputs(operation.named_result),
                absl::StrCat(operation.op, "(",
                             absl::StrJoin(operation.inputs, ", "), ")"));
}

absl::Status Tracer::Record(const std::string& name,
                            const v1::TensorSpec& tensor,
                            const std::string& origin) {
  v1::LocateShardsRequest request;
  *request.mutable_process_mesh() = mesh_;
  *request.mutable_tensor() = tensor;
  request.add_process_ids(0);
  ASSIGN_OR_RETURN(const v1::LocateShardsResponse located,
                   client_.LocateShards(request));
  tensors_[name] = tensor;
  rows_.push_back({name, cli::FormatShape(tensor.shape()),
                   cli::FormatPlacement(tensor, mesh_),
                   cli::FormatShape(located.shards(0).shape()), origin});
  return absl::OkStatus();
}

std::string Tracer::Report() const {
  std::string text = absl::StrCat(cli::FormatTable(rows_), "\n");
  for (const auto& [obligation, names] : obligations_) {
    absl::StrAppend(&text, "Computing ", absl::StrJoin(names, ", "), "\n  ",
                    obligation, "\n");
  }
  for (const auto& [move, names] : moves_) {
    absl::StrAppend(&text, "\nCommunication: ", names.size(), " x ", move, " (",
                    absl::StrJoin(names, ", "), ")\n");
  }
  return text;
}

}  // namespace shardplan::demo
