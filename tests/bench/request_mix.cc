#include "tests/bench/request_mix.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <unordered_set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "client/cli/notation.h"
#include "client/cli/one_line_request.h"
#include "core/base/status_macros.h"
#include "tests/bench/op_calls.h"

namespace shardplan::bench {
namespace {

// The standard fixes this engine's sequence, but not its distributions'.
using Random = std::mt19937_64;

int Pick(std::initializer_list<int> choices, Random& random) {
  return choices.begin()[random() % choices.size()];
}

std::string DrawSizes(absl::string_view line, Random& random) {
  const int batch = Pick({8, 16, 32, 64, 128}, random);
  const int sequence = Pick({512, 1024, 2048, 4096, 8192}, random);
  const int heads = Pick({16, 32, 40, 64}, random);
  const int head_size = Pick({64, 128}, random);
  const std::pair<absl::string_view, int> sizes[] = {
      {"$B", batch},
      {"$S", sequence},
      {"$T", batch * sequence},
      {"$N", heads},
      {"$D", head_size},
      {"$H", heads * head_size},
      {"$F", Pick({8192, 11008, 14336, 28672}, random)},
      {"$V", Pick({32000, 50257, 128256}, random)},
      {"$E", Pick({8, 16, 64}, random)},
      {"$C", Pick({64, 128, 256, 512}, random)},
      {"$P", Pick({14, 28, 56, 112}, random)}};
  std::string text(line.data(), line.size());
  for (const auto& [name, size] : sizes) {
    absl::StrReplaceAll({{name, absl::StrCat(size)}}, &text);
  }
  return text;
}

// Each mesh dim cuts a tensor dim that is long enough, holds a pending sum, or
// holds copies. Operands are drawn apart, so they often disagree.
void DrawPlacement(const v1::ProcessMesh& mesh, v1::TensorSpec& tensor,
                   Random& random) {
  constexpr int kCutPercent = 60;
  constexpr int kPartialPercent = 8;
  const int rank = tensor.shape_size();
  v1::TensorDistAttr& placement = *tensor.mutable_dist_attr();
  placement.Clear();
  std::vector<std::vector<int>> cuts(rank);
  for (int mesh_dim = 0; mesh_dim < mesh.shape_size(); ++mesh_dim) {
    const uint64_t percent = random() % 100;
    if (percent < kCutPercent && rank > 0) {
      const int dim = static_cast<int>(random() % rank);
      if (tensor.shape(dim) >= mesh.shape(mesh_dim)) {
        cuts[dim].push_back(mesh_dim);
      }
    } else if (percent >= 100 - kPartialPercent &&
               absl::StrContains(tensor.dtype(), "float")) {
      v1::TensorDistAttr::Partial& partial = *placement.add_partial();
      partial.set_mesh_dim(mesh_dim);
      partial.set_reduce(v1::TensorDistAttr::Partial::SUM);
    }
  }
  const bool nested = std::any_of(
      cuts.begin(), cuts.end(), [](const auto& dim) { return dim.size() > 1; });
  for (const std::vector<int>& mesh_dims : cuts) {
    if (nested) {
      placement.add_multi_dims_mapping()->mutable_mesh_dims()->Add(
          mesh_dims.begin(), mesh_dims.end());
    } else {
      placement.add_dims_mapping(mesh_dims.empty() ? -1 : mesh_dims[0]);
    }
  }
}

// With attributes in sorted order, so that equal requests have equal bytes.
std::string Serialize(const google::protobuf::Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream output(&bytes);
    google::protobuf::io::CodedOutputStream stream(&output);
    stream.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&stream);
  }
  return bytes;
}

absl::StatusOr<std::string> DrawRequest(const OpCallPattern& pattern,
                                        const v1::ProcessMesh& mesh,
                                        Random& random) {
  const std::vector<std::string> words =
      absl::StrSplit(DrawSizes(pattern.line, random), ' ');
  ASSIGN_OR_RETURN(cli::OneLineRequest line,
                   cli::ParseOneLineRequest(words, mesh));
  for (v1::TensorSpec& input : *line.request.mutable_inputs()) {
    if (input.absent()) continue;
    if (input.dtype().empty()) input.set_dtype("bfloat16");
    DrawPlacement(mesh, input, random);
  }
  return Serialize(line.request);
}

}  // namespace

absl::StatusOr<std::vector<MixRequest>> MakeRequestMix() {
  ASSIGN_OR_RETURN(const v1::ProcessMesh mesh, cli::ParseMesh("dp=4,tp=8"));
  const absl::Span<const OpCallPattern> patterns = OpCallPatterns();
  Random random;
  std::unordered_set<std::string> seen;
  std::vector<MixRequest> mix;
  while (mix.size() < kMixRequests) {
    const OpCallPattern& pattern = patterns[random() % patterns.size()];
    ASSIGN_OR_RETURN(std::string bytes, DrawRequest(pattern, mesh, random));
    if (seen.insert(bytes).second) {
      mix.push_back({pattern.family, std::move(bytes)});
    }
  }
  return mix;
}

std::vector<std::string> MakeBatches(absl::Span<const MixRequest> mix) {
  std::vector<std::string> batches;
  v1::BatchInferSpmdRequest batch;
  for (const MixRequest& request : mix) {
    batch.add_requests()->ParseFromString(request.bytes);
    if (batch.requests_size() == kBatchItems) {
      batches.push_back(Serialize(batch));
      batch.Clear();
    }
  }
  return batches;
}

}  // namespace shardplan::bench
