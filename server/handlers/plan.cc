#include "server/codec/plan.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "core/base/status_macros.h"
#include "core/search/planner.h"
#include "server/codec/cost.h"
#include "server/codec/graph.h"
#include "server/codec/inference.h"
#include "server/codec/sha256.h"
#include "server/handlers/handlers.h"

namespace shardplan::server {
namespace {

using Response = v1::PlanGraphResponse;

// Writes a repeated field of the response, with one element in memory at a
// time.
template <typename Message, typename Item>
absl::Status AppendEach(int number, const std::vector<Item>& items,
                        ReplyWriter& writer) {
  Message message;
  std::string bytes;
  for (const Item& item : items) {
    message.Clear();
    Encode(item, message);
    bytes.clear();
    Serialize(message, bytes);
    RETURN_IF_ERROR(writer.AppendField(number, {bytes}));
  }
  return absl::OkStatus();
}

// Strategies are most of a plan's bytes, and nodes share them. So each is
// serialized once, and copied between a node's other fields.
absl::Status AppendNodes(const Plan& plan, const Stop& stop,
                         ReplyWriter& writer) {
  constexpr size_t kNodesPerPoll = 1024;
  std::vector<std::string> strategies(plan.strategies.size());
  Response::Node before;
  Response::Node after;
  std::string before_bytes;
  std::string after_bytes;
  for (size_t i = 0; i < plan.nodes.size(); ++i) {
    if (i % kNodesPerPoll == 0) RETURN_IF_ERROR(stop.Check());
    const Plan::Node& node = plan.nodes[i];
    std::string& strategy = strategies[node.strategy];
    if (strategy.empty()) {
      Response::Node message;
      Encode(plan.strategies[node.strategy], *message.mutable_strategy());
      Serialize(message, strategy);
    }
    before.mutable_node()->Clear();
    Encode(node.node, *before.mutable_node());
    before_bytes.clear();
    Serialize(before, before_bytes);
    after_bytes.clear();
    if (node.backward_of.has_value()) {
      after.set_backward_of(*node.backward_of);
      Serialize(after, after_bytes);
    }
    RETURN_IF_ERROR(writer.AppendField(Response::kNodesFieldNumber,
                                       {before_bytes, strategy, after_bytes}));
  }
  return absl::OkStatus();
}

// Leaves out what only spells the mesh: its names, and ids that count from 0.
std::string Fingerprint(v1::ProcessMesh mesh, const ReplyChunks& plan_bytes) {
  mesh.clear_dim_names();
  int counted = 0;
  while (counted < mesh.process_ids_size() &&
         mesh.process_ids(counted) == counted) {
    ++counted;
  }
  if (counted == mesh.process_ids_size()) mesh.clear_process_ids();
  std::string bytes = Sha256(plan_bytes);
  Serialize(mesh, bytes);
  return absl::BytesToHexString(Sha256(bytes));
}

absl::Status AppendPlan(const Plan& plan, const v1::ProcessMesh& mesh,
                        const Stop& stop, ReplyWriter& writer) {
  RETURN_IF_ERROR(AppendEach<v1::Graph::Input>(Response::kInputsFieldNumber,
                                               plan.inputs, writer));
  RETURN_IF_ERROR(AppendNodes(plan, stop, writer));
  RETURN_IF_ERROR(AppendEach<Response::Output>(Response::kOutputsFieldNumber,
                                               plan.outputs, writer));
  Response totals;
  Encode(plan.cost, *totals.mutable_cost());
  totals.set_peak_memory_bytes(plan.peak_memory_bytes);
  if (plan.lower_bound_seconds.has_value()) {
    totals.set_lower_bound_seconds(*plan.lower_bound_seconds);
  }
  totals.set_fingerprint(Fingerprint(mesh, writer.written()));
  return writer.Append(totals);
}

// At most 1, so that a bound of 0 cannot make a metric infinite.
std::optional<double> Gap(const Plan& plan) {
  if (!plan.lower_bound_seconds.has_value()) return std::nullopt;
  const double excess = plan.cost.seconds() - *plan.lower_bound_seconds;
  return excess <= 0 ? 0 : excess / std::max(*plan.lower_bound_seconds, excess);
}

}  // namespace

absl::StatusOr<Parts> HandlePlanGraph(const Environment& environment,
                                      absl::string_view request,
                                      const Stop& stop, ReplyWriter& writer) {
  environment.metrics.CountPlanSearch();
  GraphRequest decoded(environment.rules);
  RETURN_IF_ERROR(Decode(request, stop, decoded));
  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const Plan plan, PlanGraph(*decoded.mesh, decoded.rules,
                                              decoded.query, *decoded.pricing));
  const std::chrono::duration<double> elapsed =
      std::chrono::steady_clock::now() - start;
  environment.metrics.CountPlan(elapsed.count(),
                                decoded.query.graph.nodes.size(), Gap(plan));
  decoded.query.graph = {};  // Makes room for the reply.
  RETURN_IF_ERROR(
      AppendPlan(plan, decoded.message.process_mesh(), stop, writer));
  return Parts();
}

}  // namespace shardplan::server
