// Answers a file of InferSpmd requests in batches that fit the server's limits.
#ifndef SHARDPLAN_CLIENT_CLI_BATCHING_H_
#define SHARDPLAN_CLIENT_CLI_BATCHING_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cli/request_file.h"
#include "client/cli/request_flags.h"
#include "shardplan/client.h"

namespace shardplan::cli {

// Receives the outcome of the file's request number `index`. An error starts
// with the request's place in the file.
using OutcomeSink = absl::FunctionRef<void(
    size_t index, const v1::InferSpmdRequest& request,
    const absl::StatusOr<v1::InferSpmdResponse>& outcome)>;

// Calls `sink` for each request, in order. A request that is unreadable or
// refused fails alone. An error is returned only if the server stops
// answering, and says from which line.
absl::Status InferInBatches(const Client& client, const RequestFile& file,
                            const RequestFlags& flags, OutcomeSink sink);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_BATCHING_H_
