#include <iostream>
#include <utility>

#include "absl/flags/flag.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/command.h"
#include "client/cli/flags.h"
#include "client/cli/json.h"
#include "client/cli/notation.h"
#include "client/cli/request_file.h"
#include "client/cli/status_macros.h"
#include "client/cli/terminal.h"

namespace shardplan::cli {
namespace {

constexpr absl::string_view kHelp = R"(Usage:
  shardplan locate --mesh MESH TENSOR [--processes IDS]
  shardplan locate FILE|-

Prints each process's block, and the process groups along each mesh dim. FILE,
or standard input for -, holds one LocateShardsRequest as JSON.

Example:
  shardplan locate --mesh dp=2,tp=2 '10x6[dp+tp,-]'
)";

// Fills in `request`, and returns where it came from.
absl::StatusOr<std::string> ReadRequest(const std::string& argument,
                                        v1::LocateShardsRequest& request) {
  if (const std::string mesh = absl::GetFlag(FLAGS_mesh); !mesh.empty()) {
    ASSIGN_OR_RETURN(*request.mutable_process_mesh(), ParseMesh(mesh));
    ASSIGN_OR_RETURN(*request.mutable_tensor(),
                     ParseTensor(argument, request.process_mesh()));
    return absl::StrCat("'", argument, "'");
  }
  const absl::StatusOr<RequestFile> file = RequestFile::Read(argument);
  if (!file.ok())
    return At("without --mesh, locate reads a file", file.status());
  if (file->size() > 1) {
    return At(file->Where(1),
              absl::InvalidArgumentError("locate takes one request"));
  }
  RETURN_IF_ERROR(file->Parse(0, request));
  return file->Where(0);
}

// The block as a NumPy index: "[0:3, 4:8]".
std::string FormatBlock(const v1::LocateShardsResponse::Shard& shard) {
  std::vector<std::string> ranges;
  for (int dim = 0; dim < shard.shape_size() && dim < shard.offset_size();
       ++dim) {
    const int64_t start = shard.offset(dim);
    ranges.push_back(shard.shape(dim) < 0
                         ? ":"
                         : absl::StrCat(start, ":", start + shard.shape(dim)));
  }
  return absl::StrCat("[", absl::StrJoin(ranges, ", "), "]");
}

void Print(const v1::LocateShardsRequest& request,
           const v1::LocateShardsResponse& response) {
  const v1::ProcessMesh& mesh = request.process_mesh();
  Table rows = {{"process", "shape", "block"}};
  for (const v1::LocateShardsResponse::Shard& shard : response.shards()) {
    rows.push_back({absl::StrCat(shard.process_id()),
                    FormatShape(shard.shape()), FormatBlock(shard)});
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
}

absl::Status Locate(const Invocation& call) {
  if (call.arguments.size() != 1) {
    return absl::InvalidArgumentError(
        "locate takes one TENSOR with --mesh, or one FILE");
  }
  v1::LocateShardsRequest request;
  ASSIGN_OR_RETURN(const std::string where,
                   ReadRequest(call.arguments[0], request));
  if (const std::string text = absl::GetFlag(FLAGS_processes); !text.empty()) {
    ASSIGN_OR_RETURN(const std::vector<int64_t> ids, ParseProcessIds(text));
    request.mutable_process_ids()->Assign(ids.begin(), ids.end());
  }
  const auto response = call.client.LocateShards(request);
  if (!response.ok()) return At(where, response.status());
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
