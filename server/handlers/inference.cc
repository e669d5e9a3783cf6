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

// Answers requests one after another. It reuses its messages, since building
// their parts anew adds about a seventh to a batch item's instructions.
class Inferrer {
 public:
  explicit Inferrer(const Environment& environment)
      : environment_(environment), arena_(first_block_, sizeof(first_block_)) {}

  template <typename Message>
  Message& New() {
    return *google::protobuf::Arena::CreateMessage<Message>(&arena_);
  }

  // The answer is valid until the next call.
  absl::StatusOr<v1::InferSpmdResponse*> Answer(absl::string_view bytes) {
    if (std::ssize(bytes) > kMaxInferBytes.value) {
      return PastLimit("request", bytes.size(), "bytes", kMaxInferBytes,
                       absl::StatusCode::kResourceExhausted);
    }
    RETURN_IF_ERROR(Parse(bytes, request_));
    RuleBook rules(environment_.rules);
    RETURN_IF_ERROR(DecodeCustomRules(request_.custom_rules(), rules));
    ASSIGN_OR_RETURN(const Rule* const rule, rules.Find(request_.op()));
    ASSIGN_OR_RETURN(const ProcessMesh mesh,
                     DecodeMesh(request_.process_mesh()));
    OpQuery query;
    RETURN_IF_ERROR(Decode(request_, mesh, query));
    const auto answer = Infer(*rule, mesh, query);
    if (!answer.ok()) return answer.status();
    response_.Clear();
    Encode(*answer, response_);
    environment_.metrics.CountInference(*rule);
    return &response_;
  }

 private:
  const Environment& environment_;
  alignas(std::max_align_t) char first_block_[64 * kKiB];
  google::protobuf::Arena arena_;
  v1::InferSpmdRequest& request_ = New<v1::InferSpmdRequest>();
  v1::InferSpmdResponse& response_ = New<v1::InferSpmdResponse>();
};

using Items = std::vector<absl::string_view>;

// Finds a batch's items without parsing them, and groups them into parts. So
// they are counted before they cost memory, are parsed in parallel, and fail
// alone even if malformed.
absl::StatusOr<std::vector<Items>> SplitBatch(absl::string_view bytes) {
  constexpr size_t kPartItems = 128;
  constexpr int kPartBytes = 32 * kKiB;
  using Request = v1::BatchInferSpmdRequest;
  const uint32_t item_tag = WireFormatLite::MakeTag(
      Request::kRequestsFieldNumber, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t*>(bytes.data()),
      static_cast<int>(bytes.size()));
  std::vector<Items> parts;
  int part_bytes = 0;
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
    if (parts.empty() || parts.back().size() == kPartItems ||
        part_bytes >= kPartBytes) {
      parts.emplace_back().reserve(kPartItems);
      part_bytes = 0;
    }
    part_bytes += size;
    parts.back().push_back(bytes.substr(stream.CurrentPosition() - size, size));
  }
  if (count > kMaxBatchItems.value) {
    return PastLimit("requests", count, "items", kMaxBatchItems,
                     absl::StatusCode::kResourceExhausted);
  }
  return parts;
}

absl::Status AppendResults(const Environment& environment,
                           absl::Span<const absl::string_view> items,
                           ReplyWriter& writer) {
  Inferrer inferrer(environment);
  auto& one_result = inferrer.New<v1::BatchInferSpmdResponse>();
  auto& result = *one_result.add_results();
  for (const absl::string_view item : items) {
    const auto response = inferrer.Answer(item);
    if (response.ok()) {
      result.unsafe_arena_set_allocated_response(*response);
    } else {
      const absl::Status& error = response.status();
      environment.metrics.CountFailedBatchItem(error.code());
      result.mutable_error()->set_code(static_cast<int>(error.code()));
      result.mutable_error()->set_message(std::string(error.message()));
    }
    RETURN_IF_ERROR(writer.Append(one_result));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Parts> HandleInferSpmd(const Environment& environment,
                                      absl::string_view request,
                                      ReplyWriter& writer) {
  Inferrer inferrer(environment);
  ASSIGN_OR_RETURN(const auto* const response, inferrer.Answer(request));
  RETURN_IF_ERROR(writer.Append(*response));
  return Parts();
}

absl::StatusOr<Parts> HandleBatchInferSpmd(const Environment& environment,
                                           absl::string_view request,
                                           ReplyWriter& /*writer*/) {
  ASSIGN_OR_RETURN(std::vector<Items> parts, SplitBatch(request));
  const int count = static_cast<int>(parts.size());
  return Parts{count, [&environment, parts = std::move(parts)](
                          int part, ReplyWriter& writer) {
                 return AppendResults(environment, parts[part], writer);
               }};
}

}  // namespace shardplan::server
