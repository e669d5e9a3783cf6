// What a handler produces. Serialized messages that are put end to end parse as
// one with their repeated fields joined, so a long reply is written in parts,
// in parallel, and never exists as one tree of objects.
#ifndef SHARDPLAN_SERVER_HANDLERS_REPLY_H_
#define SHARDPLAN_SERVER_HANDLERS_REPLY_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/base/stop.h"
#include "server/constants/limits.h"

namespace google::protobuf {
class MessageLite;
}

namespace shardplan::server {

// Adds `message` to `bytes`. Equal messages give equal bytes, maps included.
void Serialize(const google::protobuf::MessageLite& message,
               std::string& bytes);

// What comes before a field's value of message type, which is `pieces` put end
// to end.
std::string FieldPrefix(int number,
                        std::initializer_list<absl::string_view> pieces);

// Bytes put end to end. Growing one long string would take three times its
// size.
using ReplyChunks = absl::InlinedVector<std::string, 1>;

// Writes one stretch of a reply.
class ReplyWriter {
 public:
  // `total_bytes` counts the whole reply, across its writers.
  ReplyWriter(ReplyChunks& chunks, std::atomic<int64_t>& total_bytes,
              const Limit& limit = kMaxReplyBytes)
      : chunks_(chunks), total_bytes_(total_bytes), limit_(limit) {}

  // These fail if the reply would pass its limit.
  absl::Status Append(const google::protobuf::MessageLite& message);
  // Appends a field of message type, whose value is `pieces` put end to end.
  absl::Status AppendField(int number,
                           std::initializer_list<absl::string_view> pieces);

 private:
  // Makes the last chunk the one to take `size` more bytes.
  absl::Status Reserve(size_t size);

  ReplyChunks& chunks_;
  std::atomic<int64_t>& total_bytes_;
  Limit limit_;
};

// The work that a handler leaves to the worker pool. Parts run in any order and
// at once; each should be short, since calls take turns between parts. If
// `stop` ends one, a further call with the same writer continues it.
struct Parts {
  int count = 0;
  std::function<absl::Status(int part, const Stop& stop, ReplyWriter& writer)>
      write;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_HANDLERS_REPLY_H_
