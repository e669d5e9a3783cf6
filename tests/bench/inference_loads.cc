#include "tests/bench/inference_loads.h"

#include <google/protobuf/arena.h>

#include "absl/strings/str_cat.h"
#include "shardplan/v1/inference.pb.h"

namespace shardplan::bench {
namespace {

using ::google::protobuf::Arena;

absl::Status CheckBatchReply(absl::string_view reply) {
  Arena arena;
  auto& batch = *Arena::CreateMessage<v1::BatchInferSpmdResponse>(&arena);
  if (!batch.ParseFromArray(reply.data(), static_cast<int>(reply.size())) ||
      batch.results_size() != kBatchItems) {
    return absl::InternalError(absl::StrCat("got ", batch.results_size(),
                                            " results, but sent a batch of ",
                                            kBatchItems));
  }
  for (const auto& result : batch.results()) {
    if (!result.has_response()) {
      return absl::InternalError(
          absl::StrCat("a batch item failed: ", result.error().message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace

Load UnaryLoad(absl::Span<const MixRequest> mix) {
  Load load = {.rpc = "InferSpmd", .calls_in_flight = 64};
  for (const MixRequest& request : mix) load.requests.push_back(request.bytes);
  return load;
}

Load BatchLoad(absl::Span<const MixRequest> mix) {
  return {.rpc = "BatchInferSpmd",
          .requests = MakeBatches(mix),
          .items_per_call = kBatchItems,
          .check_reply = CheckBatchReply};
}

}  // namespace shardplan::bench
