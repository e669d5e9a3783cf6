#ifndef SHARDPLAN_SERVER_TRANSPORT_PLANNER_SERVICE_H_
#define SHARDPLAN_SERVER_TRANSPORT_PLANNER_SERVICE_H_

#include <atomic>
#include <memory>

#include "server/capacity/capacity.h"
#include "server/handlers/handlers.h"
#include "server/log/log.h"

namespace grpc {
class Service;
}

namespace shardplan::server {

inline constexpr char kPlannerServiceName[] = "shardplan.v1.ShardPlanner";

// Every RPC, with its handler and limits. The arguments must outlive it.
// `open_calls` counts the calls that are being read, run or sent.
std::unique_ptr<grpc::Service> MakePlannerService(
    const Environment& environment, Capacity& capacity, Log& log,
    std::atomic<int>& open_calls);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_TRANSPORT_PLANNER_SERVICE_H_
