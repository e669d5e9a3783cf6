// Protobuf's JSON mapping, less the cases that it silently misreads.
#ifndef SHARDPLAN_CLIENT_CLI_JSON_H_
#define SHARDPLAN_CLIENT_CLI_JSON_H_

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"

namespace shardplan::cli {

// Parses `text` into `message`. Besides what Protobuf refuses, this refuses
// what it would alter: a list in a list, a null in a list, a field given
// twice, and an integer that a Struct cannot hold exactly.
//
// An error starts with where(offset): the byte offset of a syntax error, or
// what OffsetOfField gives for a wrong field, which the message names by its
// path. It may be called from two threads at once.
absl::Status ParseJson(absl::string_view text,
                       absl::FunctionRef<std::string(size_t offset)> where,
                       google::protobuf::Message& message);

// With commas between them.
std::string FieldNames(const google::protobuf::Descriptor& type);

bool IsJsonObject(absl::string_view text);

// One line, with the schema's field names.
std::string ToJson(const google::protobuf::Message& message);

// The same, with the fields that are false, zero or empty.
std::string ToFullJson(const google::protobuf::Message& message);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_JSON_H_
