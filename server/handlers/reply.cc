#include "server/handlers/reply.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message_lite.h>

#include "absl/strings/str_cat.h"
#include "server/limits.h"

namespace shardplan::server {

absl::Status ReplyWriter::Append(const google::protobuf::MessageLite& message) {
  const auto size = static_cast<int64_t>(message.ByteSizeLong());
  if (total_bytes_.fetch_add(size, std::memory_order_relaxed) + size >
      kMaxReplyBytes.value) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "reply: got more than ", kMaxReplyBytes.value, " bytes, but that is ",
        kMaxReplyBytes.name, "; ask for less in one call"));
  }
  const size_t start = bytes_.size();
  bytes_.resize(start + size);
  google::protobuf::io::ArrayOutputStream array(&bytes_[start],
                                                static_cast<int>(size));
  google::protobuf::io::CodedOutputStream stream(&array);
  stream.SetSerializationDeterministic(true);  // Sorts maps.
  message.SerializeWithCachedSizes(&stream);
  return absl::OkStatus();
}

}  // namespace shardplan::server
