#ifndef SHARDPLAN_SERVER_CALLS_PLANNER_SERVICE_H_
#define SHARDPLAN_SERVER_CALLS_PLANNER_SERVICE_H_

#include <atomic>
#include <memory>

#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"
#include "server/log/log.h"

namespace grpc {
class ServerBuilder;
class Service;
}  // namespace grpc

namespace shardplan::server {

inline constexpr char kPlannerServiceName[] = "shardplan.v1.ShardPlanner";

// Registers every RPC with `builder`. The result must outlive the server, and
// the other arguments the result. `open_calls` counts the calls that are being
// read, run or sent.
std::unique_ptr<grpc::Service> AddPlannerService(const Environment& environment,
                                                 Capacity& capacity, Log& log,
                                                 std::atomic<int>& open_calls,
                                                 grpc::ServerBuilder& builder);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CALLS_PLANNER_SERVICE_H_
