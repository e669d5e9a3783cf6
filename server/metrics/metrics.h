// The server's Prometheus metrics. Every series exists from the start, so
// counting looks nothing up under a lock, and no label takes a caller's text.
#ifndef SHARDPLAN_SERVER_METRICS_METRICS_H_
#define SHARDPLAN_SERVER_METRICS_METRICS_H_

#include <prometheus/counter.h>
#include <prometheus/family.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/metric_family.h>
#include <prometheus/registry.h>

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <vector>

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

// Where the answer to a PlanGraph or PlanJob request comes from.
enum class PlanSource { kCache, kSharedSearch, kOwnSearch };

// Thread-safe, apart from adding series.
class Metrics {
 public:
  explicit Metrics(const RuleRegistry& rules);

  MethodMetrics AddMethod(const std::string& method);
  // Adds a series whose value is read at each scrape.
  void AddSampled(const std::string& name, const std::string& help,
                  prometheus::MetricType type, const prometheus::Labels& labels,
                  std::function<double()> read);

  void CountInference(const Rule& rule) const;
  void CountFailedBatchItem(absl::StatusCode code) const {
    failed_items_.Count(code);
  }
  // Does nothing unless `status` is a refusal.
  void CountRefusal(const absl::Status& status) const;
  void CountPlanRequest(PlanSource source) const {
    plan_requests_.at(source)->Increment();
  }
  void CountPlanSearch() const { plan_searches_.Increment(); }
  // `gap` is the plan's excess over its lower bound, if it has one.
  void CountPlan(double seconds, size_t nodes, std::optional<double> gap) const;
  void CountJob(double seconds) const { plan_seconds_.Observe(seconds); }

  // In Prometheus's text format.
  std::string Render() const;

 private:
  struct SampledFamily {
    prometheus::MetricFamily unread;
    std::vector<std::function<double()>> reads;  // By series.
  };

  prometheus::Registry registry_;
  std::map<std::string, SampledFamily> sampled_;  // By name.
  prometheus::Family<prometheus::Counter>& calls_;
  prometheus::Family<prometheus::Histogram>& durations_;
  prometheus::Family<prometheus::Gauge>& in_flight_;
  CodeCounters failed_items_;
  prometheus::Histogram& plan_seconds_;
  prometheus::Histogram& plan_nodes_;
  prometheus::Histogram& plan_gaps_;
  prometheus::Counter& plan_searches_;
  std::map<PlanSource, prometheus::Counter*> plan_requests_;
  std::map<std::string, prometheus::Counter*> refusals_;  // By reason.
  absl::flat_hash_map<const Rule*, prometheus::Counter*> builtin_inferences_;
  prometheus::Counter* custom_inferences_;
};

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_METRICS_METRICS_H_
