#include "server/handlers/reply.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message_lite.h>
#include <google/protobuf/wire_format_lite.h>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::MessageLite;
using ::google::protobuf::internal::WireFormatLite;
using ::google::protobuf::io::CodedOutputStream;

// `size` is what message.ByteSizeLong() has just returned.
void SerializeSized(const MessageLite& message, size_t size,
                    std::string& bytes) {
  const size_t start = bytes.size();
  bytes.resize(start + size);
  google::protobuf::io::ArrayOutputStream array(&bytes[start],
                                                static_cast<int>(size));
  CodedOutputStream stream(&array);
  stream.SetSerializationDeterministic(true);  // Sorts maps.
  message.SerializeWithCachedSizes(&stream);
}

size_t SizeOf(std::initializer_list<absl::string_view> pieces) {
  size_t size = 0;
  for (const absl::string_view piece : pieces) size += piece.size();
  return size;
}

}  // namespace

std::string FieldPrefix(int number,
                        std::initializer_list<absl::string_view> pieces) {
  uint8_t prefix[16];
  uint8_t* const end = WireFormatLite::WriteTagToArray(
      number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, prefix);
  return {prefix, CodedOutputStream::WriteVarint64ToArray(SizeOf(pieces), end)};
}

void Serialize(const MessageLite& message, std::string& bytes) {
  SerializeSized(message, message.ByteSizeLong(), bytes);
}

absl::Status ReplyWriter::Append(const MessageLite& message) {
  const size_t size = message.ByteSizeLong();
  RETURN_IF_ERROR(Reserve(size));
  SerializeSized(message, size, chunks_.back());
  return absl::OkStatus();
}

absl::Status ReplyWriter::AppendField(
    int number, std::initializer_list<absl::string_view> pieces) {
  const std::string prefix = FieldPrefix(number, pieces);
  RETURN_IF_ERROR(Reserve(prefix.size() + SizeOf(pieces)));
  std::string& chunk = chunks_.back() += prefix;
  for (const absl::string_view piece : pieces) absl::StrAppend(&chunk, piece);
  return absl::OkStatus();
}

absl::Status ReplyWriter::Reserve(size_t size) {
  const auto more = static_cast<int64_t>(size);
  if (total_bytes_.fetch_add(more, std::memory_order_relaxed) + more >
      limit_.value) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "reply: got more than ", limit_.value, " bytes, but that is ",
        limit_.name, "; ask for less in one call"));
  }
  if (!chunks_.empty()) {
    if (std::ssize(chunks_.back()) + more <= kMiB) return absl::OkStatus();
    chunks_.back().shrink_to_fit();
  }
  chunks_.emplace_back();
  return absl::OkStatus();
}

}  // namespace shardplan::server
