// The server's Prometheus metrics. Every series exists from the start, so
// counting looks nothing up under a lock, and no label takes a caller's text.
#ifndef SHARDPLAN_SERVER_METRICS_METRICS_H_
#define SHARDPLAN_SERVER_METRICS_METRICS_H_

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <initializer_list>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "core/rules/registry.h"

namespace shardplan::server {

// A counter for each of `codes`, and one for INTERNAL that takes all others.
class CodeCounters {
 public:
  CodeCounters(prometheus::Family<prometheus::Counter>& family,
               prometheus::Labels labels,
               std::initializer_list<absl::StatusCode> codes);
  void Count(absl::StatusCode code) const;

 private:
  absl::flat_hash_map<absl::StatusCode, prometheus::Counter*> counters_;
};

// The series of one RPC.
struct MethodMetrics {
  void CallStarted() const { in_flight.Increment(); }
  void CallEnded(absl::StatusCode code, double seconds) const {
    calls.Count(code);
    duration.Observe(seconds);
    in_flight.Decrement();
  }

  CodeCounters calls;
  prometheus::Histogram& duration;
  prometheus::Gauge& in_flight;
};

// Thread-safe.
class Metrics {
 public:
  explicit Metrics(const RuleRegistry& rules);

  MethodMetrics AddMethod(const std::string& method);
  void CountInference(const Rule& rule) const;
  void CountFailedBatchItem(absl::StatusCode code) const {
    failed_items_.Count(code);
  }
  // `gap` is the plan's excess over its lower bound, if it has one.
  void CountPlan(double seconds, size_t nodes, std::optional<double> gap) const;

  // In Prometheus's text format.
  std::string Render() const;

 private:
  prometheus::Registry registry_;
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Histogram>& durations_;
  prometheus::Family<prometheus::Gauge>& in_flight_;
  CodeCounters failed_items_;
  prometheus::Histogram& plan_seconds_;
  prometheus::Histogram& plan_nodes_;
  prometheus::Histogram& plan_gaps_;
  absl::flat_hash_map<const Rule*, prometheus::Counter*> builtin_inferences_;
  prometheus::Counter* custom_inferences_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_METRICS_METRICS_H_
