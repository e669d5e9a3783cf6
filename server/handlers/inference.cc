#include "server/codec/inference.h"

#include <google/protobuf/arena.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <utility>
#include <vector>

#include "core/base/status_macros.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"
#include "server/handlers/handlers.h"
#include "server/limits.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::internal::WireFormatLite;

// An arena whose first block is on the stack, and holds an ordinary call.
class StackArena {
 public:
  StackArena() : arena_(block_, sizeof(block_)) {}

  template <typename Message>
  Message& New() {
    return *google::protobuf::Arena::CreateMessage<Message>(&arena_);
  }

 private:
  alignas(std::max_align_t) char block_[16 * kKiB];
  google::protobuf::Arena arena_;
};

absl::Status InferOne(const Environment& environment, absl::string_view bytes,
                      StackArena& arena, v1::InferSpmdResponse& response) {
  if (std::ssize(bytes) > kMaxInferBytes.value) {
    return PastLimit("request", bytes.size(), "bytes", kMaxInferBytes,
                     absl::StatusCode::kResourceExhausted);
  }
  auto& request = arena.New<v1::InferSpmdRequest>();
  RETURN_IF_ERROR(Parse(bytes, request));
  RuleBook rules(environment.rules);
  RETURN_IF_ERROR(DecodeCustomRules(request.custom_rules(), rules));
  ASSIGN_OR_RETURN(const Rule* const rule, rules.Find(request.op()));
  ASSIGN_OR_RETURN(const ProcessMesh mesh, DecodeMesh(request.process_mesh()));
  OpQuery query;
  RETURN_IF_ERROR(Decode(request, mesh, query));
  const absl::StatusOr<Answer> answer = Infer(*rule, mesh, query);
  if (!answer.ok()) return answer.status();
  Encode(*answer, response);
  environment.metrics.CountInference(*rule);
  return absl::OkStatus();
}

// Finds a batch's items without parsing them. So they are counted before they
// cost memory, are parsed in parallel, and fail alone even if malformed.
absl::StatusOr<std::vector<absl::string_view>> SplitBatch(
    absl::string_view bytes) {
  using Request = v1::BatchInferSpmdRequest;
  const uint32_t item_tag = WireFormatLite::MakeTag(
      Request::kRequestsFieldNumber, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t*>(bytes.data()),
      static_cast<int>(bytes.size()));
  std::vector<absl::string_view> items;
  int64_t count = 0;
  while (stream.CurrentPosition() < std::ssize(bytes)) {
    const uint32_t tag = stream.ReadTag();
    if (tag != item_tag && tag != 0) {
      return UnknownField(WireFormatLite::GetTagFieldNumber(tag),
                          Request::descriptor()->name());
    }
    int size = 0;
    if (tag == 0 || !stream.ReadVarintSizeAsInt(&size) || !stream.Skip(size)) {
      return Unparsable(Request::descriptor()->name());
    }
    if (++count > kMaxBatchItems.value) continue;
    items.push_back(bytes.substr(stream.CurrentPosition() - size, size));
  }
  if (count > kMaxBatchItems.value) {
    return PastLimit("requests", count, "items", kMaxBatchItems,
                     absl::StatusCode::kResourceExhausted);
  }
  return items;
}

// The index of each part's first item, and then the number of items.
std::vector<size_t> PartBounds(absl::Span<const absl::string_view> items) {
  constexpr size_t kPartItems = 128;
  constexpr size_t kPartBytes = 32 * kKiB;
  std::vector<size_t> bounds = {0};
  size_t bytes = 0;
  for (size_t end = 1; end <= items.size(); ++end) {
    bytes += items[end - 1].size();
    if (end == items.size() || end - bounds.back() == kPartItems ||
        bytes >= kPartBytes) {
      bounds.push_back(end);
      bytes = 0;
    }
  }
  return bounds;
}

absl::Status AppendResult(const Environment& environment,
                          absl::string_view item, ReplyWriter& writer) {
  StackArena arena;
  auto& response = arena.New<v1::BatchInferSpmdResponse>();
  auto& result = *response.add_results();
  const absl::Status status =
      InferOne(environment, item, arena, *result.mutable_response());
  if (!status.ok()) {
    environment.metrics.CountFailedBatchItem(status.code());
    result.mutable_error()->set_code(static_cast<int>(status.code()));
    result.mutable_error()->set_message(std::string(status.message()));
  }
  return writer.Append(response);
}

}  // namespace

absl::StatusOr<Parts> HandleInferSpmd(const Environment& environment,
                                      absl::string_view request,
                                      ReplyWriter& writer) {
  StackArena arena;
  auto& response = arena.New<v1::InferSpmdResponse>();
  RETURN_IF_ERROR(InferOne(environment, request, arena, response));
  RETURN_IF_ERROR(writer.Append(response));
  return Parts();
}

absl::StatusOr<Parts> HandleBatchInferSpmd(const Environment& environment,
                                           absl::string_view request,
                                           ReplyWriter& /*writer*/) {
  ASSIGN_OR_RETURN(std::vector<absl::string_view> items, SplitBatch(request));
  std::vector<size_t> bounds = PartBounds(items);
  const int count = static_cast<int>(bounds.size()) - 1;
  return Parts{count,
               [&environment, items = std::move(items),
                bounds = std::move(bounds)](int part, ReplyWriter& writer) {
                 for (size_t i = bounds[part]; i < bounds[part + 1]; ++i) {
                   RETURN_IF_ERROR(AppendResult(environment, items[i], writer));
                 }
                 return absl::OkStatus();
               }};
}

}  // namespace shardplan::server
