#include <iostream>
#include <set>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/block_grid.h"
#include "client/cli/command.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/request_file.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

constexpr absl::string_view kHelp = R"(Usage:
  shardplan locate --mesh MESH TENSOR [--processes IDS]
  shardplan locate FILE|-

Prints each process's block, and the process groups along each mesh dim. A 1-D
or 2-D tensor is also drawn as a grid, with the holders' ids in each block.
FILE, or standard input for -, holds one LocateShardsRequest as JSON.

Example:
  shardplan locate --mesh dp=2,tp=2 '10x6[dp+tp,-]'
)";

// Fills in `request`, and returns where it came from.
absl::StatusOr<Blamer> ReadRequest(absl::Span<const std::string> arguments,
                                   v1::LocateShardsRequest& request) {
  const std::string mesh = absl::GetFlag(FLAGS_mesh);
  if (mesh.empty()) return ReadWithoutMesh("locate", arguments, request);
  if (arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "locate takes one TENSOR with --mesh, or one FILE");
  }
  ASSIGN_OR_RETURN(*request.mutable_process_mesh(), ParseMesh(mesh));
  ASSIGN_OR_RETURN(*request.mutable_tensor(),
                   ParseTensor(arguments[0], request.process_mesh()));
  return BlameArguments(absl::StrCat("'", arguments[0], "'"));
}

Block ToBlock(const v1::LocateShardsResponse::Shard& shard) {
  Block block = {.process_id = shard.process_id()};
  for (int dim = 0; dim < shard.shape_size() && dim < shard.offset_size();
       ++dim) {
    block.ranges.push_back({shard.offset(dim), shard.shape(dim)});
  }
  return block;
}

// As a NumPy index: "[0:3, 4:8]".
std::string FormatBlock(const Block& block) {
  const auto append = [](std::string* out, const Range& range) {
    out->append(FormatRange(range));
  };
  return absl::StrCat("[", absl::StrJoin(block.ranges, ", ", append), "]");
}

// Says why several processes share a cell of the grid.
std::string DescribeSharing(const v1::TensorDistAttr& attr,
                            const v1::ProcessMesh& mesh) {
  std::set<int32_t> cut(attr.dims_mapping().begin(), attr.dims_mapping().end());
  for (const auto& cuts : attr.multi_dims_mapping()) {
    cut.insert(cuts.mesh_dims().begin(), cuts.mesh_dims().end());
  }
  std::set<int32_t> pending;
  for (const auto& partial : attr.partial()) pending.insert(partial.mesh_dim());

  std::vector<int32_t> copies;
  std::vector<int32_t> partials;
  for (int32_t dim = 0; dim < mesh.shape_size(); ++dim) {
    if (cut.contains(dim) || mesh.shape(dim) == 1) continue;
    (pending.contains(dim) ? partials : copies).push_back(dim);
  }
  std::string text;
  if (!copies.empty()) {
    absl::StrAppend(&text, "  processes along ", FormatMeshDims(copies, mesh),
                    " hold copies of their block\n");
  }
  if (!partials.empty()) {
    absl::StrAppend(&text, "  processes along ", FormatMeshDims(partials, mesh),
                    " hold partial values of their block\n");
  }
  return text;
}

void Print(const v1::LocateShardsRequest& request,
           const v1::LocateShardsResponse& response) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  Table rows = {{"process", "shape", "block"}};
  std::vector<Block> blocks;
  for (const v1::LocateShardsResponse::Shard& shard : response.shards()) {
    blocks.push_back(ToBlock(shard));
    rows.push_back({absl::StrCat(shard.process_id()),
                    FormatShape(shard.shape()), FormatBlock(blocks.back())});
  }
  std::cout << Printable(FormatTensor(request.tensor(), mesh)) << " on "
            << FormatMesh(mesh) << "\n"
            << FormatTable(std::move(rows), "  ");
  for (int32_t dim = 0; dim < response.groups_size(); ++dim) {
    std::cout << "  groups along " << FormatMeshDims({dim}, mesh) << ":";
    for (const auto& group : response.groups(dim).groups()) {
      std::cout << " {" << absl::StrJoin(group.process_ids(), ",") << "}";
    }
    std::cout << "\n";
  }
  // Last, where it stays in view below a long table.
  if (const int rank = request.tensor().shape_size(); rank == 1 || rank == 2) {
    std::cout << "\n"
              << DrawBlocks(blocks)
              << DescribeSharing(request.tensor().dist_attr(), mesh);
  }
}

absl::Status Locate(const Invocation& call) {
  v1::LocateShardsRequest request;
  ASSIGN_OR_RETURN(const Blamer blame, ReadRequest(call.arguments, request));
  if (const std::string text = absl::GetFlag(FLAGS_processes); !text.empty()) {
    ASSIGN_OR_RETURN(const std::vector<int64_t> ids, ParseProcessIds(text));
    request.mutable_process_ids()->Assign(ids.begin(), ids.end());
  }
  const auto response = call.client.LocateShards(request);
  if (!response.ok()) return blame(response.status());
  if (call.json) {
    std::cout << ToJson(*response) << "\n";
  } else {
    Print(request, *response);
  }
  return absl::OkStatus();
}

}  // namespace

Command LocateCommand() {
  return {.name = "locate",
          .summary = "show which block of a tensor each process holds",
          .help = absl::StrCat(kHelp, kTensorHelp),
          .flags = {"mesh", "processes"},
          .run = Locate};
}

}  // namespace shardplan::cli
