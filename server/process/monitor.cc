#include "server/process/monitor.h"

#include <unistd.h>

#include <chrono>
#include <ctime>
#include <fstream>
#include <string>

#include "server/process/heap.h"

namespace shardplan::server {
namespace {

constexpr auto kGauge = prometheus::MetricType::Gauge;

void ReportPool(const WorkerPool& pool, Metrics& metrics) {
  const prometheus::Labels labels = {{"pool", pool.options().name}};
  metrics.AddSampled("shardplan_workers", "Threads of a pool.", kGauge, labels,
                     [&pool] { return pool.options().threads; });
  metrics.AddSampled("shardplan_busy_workers", "Threads of a pool at work.",
                     kGauge, labels, [&pool] { return pool.busy(); });
  metrics.AddSampled("shardplan_queued_tasks",
                     "Calls or plans that wait for a thread of a pool.", kGauge,
                     labels, [&pool] { return pool.queued(); });
  metrics.AddSampled("shardplan_queued_tasks_limit",
                     "How many may wait before more are refused.", kGauge,
                     labels, [&pool] { return pool.options().max_queued; });
}

void ReportBudget(const std::string& name, const std::string& contents,
                  const Budget& budget, Metrics& metrics) {
  metrics.AddSampled(name + "_bytes", "Memory held by " + contents, kGauge, {},
                     [&budget] { return budget.used_bytes(); });
  metrics.AddSampled(name + "_limit_bytes", "Memory allowed for " + contents,
                     kGauge, {}, [&budget] { return budget.limit_bytes(); });
}

double ResidentBytes() {
  double mapped_pages = 0;
  double resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

double CpuSeconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

}  // namespace

void ReportCapacity(const Capacity& capacity, Metrics& metrics) {
  for (const WorkerPool* pool :
       {&capacity.turns, &capacity.searches, &capacity.plans}) {
    ReportPool(*pool, metrics);
  }
  ReportBudget("shardplan_work_memory",
               "requests, searches and unsent replies.", capacity.memory,
               metrics);
  ReportBudget("shardplan_plan_cache", "cached plans.",
               capacity.plan_cache_memory, metrics);
  metrics.AddSampled("shardplan_process_resident_memory_bytes",
                     "Resident memory of the server.", kGauge, {},
                     ResidentBytes);
  metrics.AddSampled("shardplan_process_cpu_seconds_total",
                     "User and system time of the server.",
                     prometheus::MetricType::Counter, {}, CpuSeconds);
}

std::jthread StartHousekeeping(Capacity& capacity) {
  return std::jthread([&capacity](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      capacity.plan_uploads.PassStalled(UploadQueue::Clock::now());
      capacity.other_uploads.PassStalled(UploadQueue::Clock::now());
      TrimHeap();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  });
}

}  // namespace shardplan::server
