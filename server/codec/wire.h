// Reading messages strictly: what this server does not know, it refuses.
#ifndef SHARDPLAN_SERVER_CODEC_WIRE_H_
#define SHARDPLAN_SERVER_CODEC_WIRE_H_

#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/base/errors.h"

namespace shardplan::server {

// The error is about the field "<number>", so that Within completes its path.
inline absl::Status UnknownField(int number, absl::string_view message_name) {
  return Invalid("<field ", number, ">: got a value, but this server's ",
                 message_name,
                 " has no such field of that type; is the client newer?");
}

// Looks at `message` alone. Each decoder checks the messages that it visits,
// which is much cheaper than a walk by reflection.
template <typename Message>
absl::Status CheckKnownFields(const Message& message) {
  static const auto* const kReflection = Message::GetReflection();
  const auto& unknown = kReflection->GetUnknownFields(message);
  if (unknown.empty()) return absl::OkStatus();
  return UnknownField(unknown.field(0).number(), Message::descriptor()->name());
}

inline absl::Status Unparsable(absl::string_view message_name) {
  return Invalid("request: got bytes that are no ", message_name,
                 ": they are malformed or nested too deeply, or some text is "
                 "not UTF-8");
}

template <typename Message>
absl::Status Parse(absl::string_view bytes, Message& message) {
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return Unparsable(Message::descriptor()->name());
  }
  return CheckKnownFields(message);
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_WIRE_H_
