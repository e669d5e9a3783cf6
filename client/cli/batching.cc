#include "client/cli/batching.h"

#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "client/cli/terminal.h"
#include "core/base/status_macros.h"
#include "google/protobuf/io/coded_stream.h"

namespace shardplan::cli {
namespace {

struct Item {
  size_t index;
  v1::InferSpmdRequest request;
  absl::Status parsed;
};

int64_t Limit(const v1::GetServerInfoResponse& info, const std::string& name) {
  const auto found = info.limits().find(name);
  return found == info.limits().end() ? std::numeric_limits<int64_t>::max()
                                      : found->second;
}

// A tag, a length and the request.
int64_t BytesInBatch(const v1::InferSpmdRequest& request) {
  const size_t bytes = request.ByteSizeLong();
  return 1 + google::protobuf::io::CodedOutputStream::VarintSize64(bytes) +
         bytes;
}

absl::Status ToStatus(const v1::BatchInferSpmdResponse::Error& error) {
  const int code = error.code() == 0
                       ? static_cast<int>(absl::StatusCode::kUnknown)
                       : error.code();
  return {static_cast<absl::StatusCode>(code), error.message()};
}

absl::Status Send(const Client& client, const RequestFile& file,
                  absl::Span<const Item> items, OutcomeSink sink) {
  v1::BatchInferSpmdRequest batch;
  for (const Item& item : items) {
    if (item.parsed.ok()) *batch.add_requests() = item.request;
  }
  absl::StatusOr<v1::BatchInferSpmdResponse> reply =
      client.BatchInferSpmd(batch);
  if (reply.ok() && reply->results_size() != batch.requests_size()) {
    reply = absl::InternalError("the reply has the wrong number of results");
  }

  // The size of a reply cannot be known beforehand, and one request may be too
  // large or deep for any batch. Halving leaves only such a request to fail.
  const bool refused = absl::IsResourceExhausted(reply.status()) ||
                       absl::IsInvalidArgument(reply.status());
  if (refused && items.size() > 1) {
    RETURN_IF_ERROR(Send(client, file, items.first(items.size() / 2), sink));
    return Send(client, file, items.subspan(items.size() / 2), sink);
  }
  if (!reply.ok() && !refused) {
    return At(
        absl::StrCat(file.Where(items[0].index), " and later are unanswered"),
        reply.status());
  }

  int next = 0;
  for (const Item& item : items) {
    absl::StatusOr<v1::InferSpmdResponse> outcome;
    if (!item.parsed.ok()) {
      outcome = item.parsed;
    } else if (refused) {
      outcome = file.Blame(item.index, reply.status());
    } else if (auto& result = *reply->mutable_results(next++);
               result.has_response()) {
      outcome = std::move(*result.mutable_response());
    } else {
      outcome = file.Blame(item.index, ToStatus(result.error()));
    }
    sink(item.index, item.request, outcome);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status InferInBatches(const Client& client, const RequestFile& file,
                            const RequestFlags& flags, OutcomeSink sink) {
  ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info,
                   client.GetServerInfo());
  const int64_t max_items = Limit(info, "max_batch_items");
  const int64_t max_bytes = Limit(info, "max_batch_infer_spmd_request_bytes");

  std::vector<Item> items;
  int64_t batch_bytes = 0;
  for (size_t index = 0; index < file.size(); ++index) {
    Item item = {.index = index};
    item.parsed = file.Parse(index, item.request);
    if (item.parsed.ok()) {
      const absl::Status applied = flags.ApplyTo(item.request);
      if (!applied.ok()) item.parsed = At(file.Where(index), applied);
    }
    const int64_t bytes = BytesInBatch(item.request);
    if (!items.empty() &&
        (std::ssize(items) >= max_items || batch_bytes + bytes > max_bytes)) {
      RETURN_IF_ERROR(Send(client, file, items, sink));
      items.clear();
      batch_bytes = 0;
    }
    items.push_back(std::move(item));
    batch_bytes += bytes;
  }
  return Send(client, file, items, sink);
}

}  // namespace shardplan::cli
