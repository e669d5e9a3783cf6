#include "server/metrics/metrics.h"

#include <prometheus/text_serializer.h>

#include <utility>

#include "server/capacity/refusal.h"
#include "server/constants/version.h"

namespace shardplan::server {
namespace {

using Code = absl::StatusCode;

prometheus::Histogram& AddHistogram(
    prometheus::Registry& registry, const std::string& name,
    const std::string& help,
    const prometheus::Histogram::BucketBoundaries& bounds) {
  return prometheus::BuildHistogram()
      .Name(name)
      .Help(help)
      .Register(registry)
      .Add({}, bounds);
}

prometheus::Family<prometheus::Counter>& AddCounters(
    prometheus::Registry& registry, const std::string& name,
    const std::string& help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

}  // namespace

CodeCounters::CodeCounters(prometheus::Family<prometheus::Counter>& family,
                           prometheus::Labels labels,
                           std::initializer_list<Code> codes) {
  const auto add = [&](Code code) {
    labels["code"] = absl::StatusCodeToString(code);
    counters_[code] = &family.Add(labels);
  };
  for (const Code code : codes) add(code);
  add(Code::kInternal);
}

void CodeCounters::Count(Code code) const {
  const auto found = counters_.find(code);
  (found != counters_.end() ? found->second : counters_.at(Code::kInternal))
      ->Increment();
}

Metrics::Metrics(const RuleRegistry& rules)
    : calls_(AddCounters(registry_, "shardplan_calls_total",
                         "Finished calls, by method and gRPC status code.")),
      durations_(prometheus::BuildHistogram()
                     .Name("shardplan_call_duration_seconds")
                     .Help("Time from a request's arrival to its reply.")
                     .Register(registry_)),
      in_flight_(prometheus::BuildGauge()
                     .Name("shardplan_calls_in_flight")
                     .Help("Calls that have arrived and are not answered yet.")
                     .Register(registry_)),
      failed_items_(
          AddCounters(registry_, "shardplan_failed_batch_items_total",
                      "Batch items that got an error, by gRPC status code."),
          {},
          {Code::kInvalidArgument, Code::kNotFound, Code::kResourceExhausted,
           Code::kFailedPrecondition}),
      plan_seconds_(AddHistogram(
          registry_, "shardplan_plan_duration_seconds",
          "Time to find a plan, without queueing, decoding or encoding.",
          {1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10,
           25, 60})),
      plan_nodes_(
          AddHistogram(registry_, "shardplan_plan_graph_nodes",
                       "Nodes in a planned graph, without its backward pass.",
                       {10, 30, 100, 300, 1e3, 3e3, 1e4, 3e4, 1e5, 3e5})),
      plan_gaps_(AddHistogram(
          registry_, "shardplan_plan_gap_ratio",
          "A searched plan's excess over its lower bound, capped at 1.",
          {0, 1e-3, 2.5e-3, 5e-3, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5})),
      plan_searches_(AddCounters(registry_, "shardplan_plan_searches_total",
                                 "Searches for a plan that a worker began.")
                         .Add({})) {
  auto& requests = AddCounters(
      registry_, "shardplan_plan_requests_total",
      "Requests for a plan: found in the cache, joined to a search, or new.");
  plan_requests_ = {
      {PlanSource::kCache, &requests.Add({{"outcome", "hit"}})},
      {PlanSource::kSharedSearch, &requests.Add({{"outcome", "shared"}})},
      {PlanSource::kOwnSearch, &requests.Add({{"outcome", "miss"}})}};
  auto& refusals =
      AddCounters(registry_, "shardplan_refusals_total",
                  "Calls refused with UNAVAILABLE, by what was full.");
  for (const char* reason : {kQueueFull, kMemoryFull, kUploadsFull}) {
    refusals_[reason] = &refusals.Add({{"reason", reason}});
  }
  auto& inferences =
      AddCounters(registry_, "shardplan_inferences_total",
                  "Answered inferences, alone or in a batch, by op.");
  for (const Rule* rule : rules.SortedByOp()) {
    builtin_inferences_[rule] = &inferences.Add({{"op", rule->op}});
  }
  custom_inferences_ = &inferences.Add({{"op", "custom"}});
  prometheus::BuildGauge()
      .Name("shardplan_build_info")
      .Help("Always 1. Its label gives the server's version.")
      .Register(registry_)
      .Add({{"version", kVersion}})
      .Set(1);
}

MethodMetrics Metrics::AddMethod(const std::string& method) {
  const prometheus::Labels labels = {{"method", method}};
  const prometheus::Histogram::BucketBoundaries seconds = {
      5e-6, 1e-5,  2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
      0.01, 0.025, 0.05,   0.1,  0.25, 0.5,    1,    2.5,  5,      10};
  return {
      .calls = CodeCounters(
          calls_, labels,
          {Code::kOk, Code::kCancelled, Code::kInvalidArgument,
           Code::kDeadlineExceeded, Code::kNotFound, Code::kResourceExhausted,
           Code::kFailedPrecondition, Code::kUnavailable}),
      .duration = durations_.Add(labels, seconds),
      .in_flight = in_flight_.Add(labels)};
}

void Metrics::AddSampled(const std::string& name, const std::string& help,
                         prometheus::MetricType type,
                         const prometheus::Labels& labels,
                         std::function<double()> read) {
  SampledFamily& family =
      sampled_.try_emplace(name, SampledFamily{{name, help, type}})
          .first->second;
  prometheus::ClientMetric& series = family.unread.metric.emplace_back();
  for (const auto& [label, value] : labels) {
    series.label.push_back({label, value});
  }
  family.reads.push_back(std::move(read));
}

void Metrics::CountRefusal(const absl::Status& status) const {
  const auto found = refusals_.find(ReasonOf(status));
  if (found != refusals_.end()) found->second->Increment();
}

void Metrics::CountInference(const Rule& rule) const {
  const auto found = builtin_inferences_.find(&rule);
  (found != builtin_inferences_.end() ? found->second : custom_inferences_)
      ->Increment();
}

void Metrics::CountPlan(double seconds, size_t nodes,
                        std::optional<double> gap) const {
  plan_seconds_.Observe(seconds);
  plan_nodes_.Observe(static_cast<double>(nodes));
  if (gap.has_value()) plan_gaps_.Observe(*gap);
}

std::string Metrics::Render() const {
  std::vector<prometheus::MetricFamily> families = registry_.Collect();
  for (const auto& [name, sampled] : sampled_) {
    auto& series = families.emplace_back(sampled.unread).metric;
    for (size_t i = 0; i < series.size(); ++i) {
      // The family's type says which of the two is written.
      series[i].gauge.value = series[i].counter.value = sampled.reads[i]();
    }
  }
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace shardplan::server
