// Meshes and tensors as people type and read them:
//
//   dp=4,tp=8    4x8
//   64x4096[dp,tp]    bfloat16:?x4096[dp+tp,-]    64x8[0,-] sum(1)
//   scalar max(tp)    absent
//
// Whatever is formatted parses back to the same placement. A parse error
// quotes the text and gives the column. Only the syntax is checked here: the
// server judges the meaning.
#ifndef SHARDPLAN_CLIENT_CLI_NOTATION_H_
#define SHARDPLAN_CLIENT_CLI_NOTATION_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "shardplan/v1/cost.pb.h"
#include "shardplan/v1/placement.pb.h"

namespace shardplan::cli {

absl::StatusOr<v1::ProcessMesh> ParseMesh(absl::string_view text);
absl::StatusOr<v1::TensorSpec> ParseTensor(absl::string_view text,
                                           const v1::ProcessMesh& mesh);
// Another placement for `tensor`: "[-,dp] sum(tp)", or with the tensor's shape
// before it.
absl::StatusOr<v1::TensorDistAttr> ParsePlacement(absl::string_view text,
                                                  const v1::TensorSpec& tensor,
                                                  const v1::ProcessMesh& mesh);
// "tp" or "1".
absl::StatusOr<int32_t> ParseMeshDim(absl::string_view text,
                                     const v1::ProcessMesh& mesh);
// "0,9,31".
absl::StatusOr<std::vector<int64_t>> ParseProcessIds(absl::string_view text);
// BANDWIDTH[+LATENCY] for each link: "50GB/s+20us,450GB/s".
absl::StatusOr<std::vector<v1::Cluster::Link>> ParseLinks(
    absl::string_view text);

// Mesh dims go by name, or by index if some name could not be typed back.
std::string FormatMesh(const v1::ProcessMesh& mesh);
std::string FormatMeshDims(absl::Span<const int32_t> mesh_dims,
                           const v1::ProcessMesh& mesh,
                           absl::string_view separator = ",");
// "64x?" or "scalar".
std::string FormatShape(absl::Span<const int64_t> shape);
// "[dp,-] sum(tp)". Equal placements give equal text, however the message
// spells them.
std::string FormatPlacement(const v1::TensorSpec& tensor,
                            const v1::ProcessMesh& mesh);
// `tensor` as `placement` would place it.
std::string FormatTensor(v1::TensorSpec tensor,
                         const v1::TensorDistAttr& placement,
                         const v1::ProcessMesh& mesh);
std::string FormatTensor(const v1::TensorSpec& tensor,
                         const v1::ProcessMesh& mesh);

// Whether `word` can name a mesh dim or an attribute: letters, digits and
// underscores, not starting with a digit.
bool IsName(absl::string_view word);

// "'TEXT', column N", for the character at byte `offset`.
std::string ArgumentPosition(absl::string_view text, size_t offset);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_NOTATION_H_
