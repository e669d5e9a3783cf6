// What a program may mean, and so the server accepts, but a person types only
// by mistake.
#ifndef SHARDPLAN_CLIENT_CLI_SLIPS_H_
#define SHARDPLAN_CLIENT_CLI_SLIPS_H_

#include "absl/status/status.h"
#include "google/protobuf/message.h"

namespace shardplan::cli {

// Refuses placed outputs in a request that states no direction. An error starts
// with the field's path.
absl::Status CheckSlips(const google::protobuf::Message& request);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_SLIPS_H_
