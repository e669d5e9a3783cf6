#ifndef SHARDPLAN_SERVER_PROCESS_MONITOR_H_
#define SHARDPLAN_SERVER_PROCESS_MONITOR_H_

#include <thread>

#include "server/capacity/capacity.h"
#include "server/metrics/metrics.h"

namespace shardplan::server {

// Adds the series that show how full the server is. `capacity` must outlive
// every scrape.
void ReportCapacity(const Capacity& capacity, Metrics& metrics);

// Until the thread is destroyed, it lets uploads pass those that have stalled,
// and returns freed memory to the system.
std::jthread StartHousekeeping(Capacity& capacity);

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_PROCESS_MONITOR_H_
