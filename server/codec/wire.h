// Reading messages strictly: what this server does not know, it refuses.
#ifndef SHARDPLAN_SERVER_CODEC_WIRE_H_
#define SHARDPLAN_SERVER_CODEC_WIRE_H_

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "core/base/errors.h"
#include "core/base/status_macros.h"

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

inline absl::Status Unparsable(absl::string_view message_name,
                               absl::string_view field = "request") {
  return Invalid(field, ": got bytes that are no ", message_name,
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

// The error for a value past the last of an enum that counts from 0.
inline absl::Status UnknownValue(absl::string_view field, int value, int last) {
  return Invalid(field, ": got ", value, ", but this server knows 0 to ", last);
}

inline absl::Status Missing(absl::string_view field) {
  return Invalid(field, ": got nothing, but one is required");
}

// A map's entries by key. Its own order varies from run to run, and the first
// error must not.
template <typename Map>
auto SortedEntries(const Map& map) {
  absl::InlinedVector<const typename Map::value_type*, 8> entries;
  for (const auto& entry : map) entries.push_back(&entry);
  std::sort(entries.begin(), entries.end(),
            [](const auto* a, const auto* b) { return a->first < b->first; });
  return entries;
}

// Adds `values` to a repeated field of numbers or of strings.
template <typename Field>
void Copy(const auto& values, Field& field) {
  for (const auto& value : values) {
    *field.Add() = static_cast<typename Field::value_type>(value);
  }
}

struct WireField {
  int number;
  absl::string_view bytes;                   // From its tag on.
  std::optional<absl::string_view> payload;  // If it is length-delimited.
};

// Visits the fields of a serialized `Message` without parsing them. Parsed, a
// message can be fifty times larger, so long ones are read piece by piece.
template <typename Message, typename Visit>
absl::Status ForEachField(absl::string_view bytes, Visit visit) {
  using ::google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream stream(
      reinterpret_cast<const uint8_t*>(bytes.data()),
      static_cast<int>(bytes.size()));
  for (int start = 0; start < std::ssize(bytes);) {
    const uint32_t tag = stream.ReadTag();
    const bool delimited = WireFormatLite::GetTagWireType(tag) ==
                           WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
    WireField field = {WireFormatLite::GetTagFieldNumber(tag)};
    int size = 0;
    const bool skipped =
        delimited ? stream.ReadVarintSizeAsInt(&size) && stream.Skip(size)
                  : WireFormatLite::SkipField(&stream, tag);
    if (!skipped || field.number == 0) {
      return Unparsable(Message::descriptor()->name());
    }
    const int end = stream.CurrentPosition();
    field.bytes = bytes.substr(start, end - start);
    if (delimited) field.payload = bytes.substr(end - size, size);
    RETURN_IF_ERROR(visit(field));
    start = end;
  }
  return absl::OkStatus();
}

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CODEC_WIRE_H_
