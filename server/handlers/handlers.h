// One function per RPC: decode, call the core, encode. None knows of gRPC.
#ifndef SHARDPLAN_SERVER_HANDLERS_HANDLERS_H_
#define SHARDPLAN_SERVER_HANDLERS_HANDLERS_H_

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/base/stop.h"
#include "core/rules/registry.h"
#include "server/handlers/reply.h"
#include "server/metrics/metrics.h"

namespace shardplan::server {

// Shared by all calls.
struct Environment {
  const RuleRegistry& rules;
  Metrics& metrics;
};

// Writes the start of the reply and returns the parts that follow it.
// `request` is the serialized message, and outlives them. A handler writes
// nothing before its first poll of `stop`, so it can be run again from there.
using Handler = absl::StatusOr<Parts>(const Environment& environment,
                                      absl::string_view request,
                                      const Stop& stop, ReplyWriter& writer);

Handler HandleInferSpmd;
Handler HandleBatchInferSpmd;
Handler HandleListRules;
Handler HandleGetServerInfo;
Handler HandleLocateShards;
Handler HandlePlanReshard;
Handler HandleListStrategies;
Handler HandlePlanGraph;
Handler HandlePlanJob;

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_HANDLERS_HANDLERS_H_
