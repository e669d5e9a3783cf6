// Sets a message's fields from what was typed for them.
#ifndef SHARDPLAN_CLIENT_CLI_FIELD_TEXT_H_
#define SHARDPLAN_CLIENT_CLI_FIELD_TEXT_H_

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"

namespace shardplan::cli {

// `path` is that of a field, as in "layout.tensor". The text of a list is as in
// "9,8,8", that of a time has a unit, and that of a message is as in
// "tensor=8,stage_layers=9,8,8,recompute=full". Only the form is checked.
absl::Status SetField(absl::string_view path, absl::string_view text,
                      google::protobuf::Message& message);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_FIELD_TEXT_H_
