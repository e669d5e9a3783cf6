#include "server/codec/plan.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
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

using Pieces = std::initializer_list<absl::string_view>;

std::string Serialized(const google::protobuf::MessageLite& message) {
  std::string bytes;
  Serialize(message, bytes);
  return bytes;
}

// Writes a plan with one element in memory at a time. The fingerprint covers
// each element as it would be sent without the fields that only describe it.
class PlanWriter {
 public:
  PlanWriter(const Plan& plan, ReplyWriter& writer)
      : plan_(plan), writer_(writer) {}

  absl::Status Write(const v1::ProcessMesh& mesh, const Stop& stop) {
    for (const Graph::Input& input : plan_.inputs) {
      v1::Graph::Input message;
      Encode(input, message);
      RETURN_IF_ERROR(
          Append(Response::kInputsFieldNumber, Serialized(message), ""));
    }
    RETURN_IF_ERROR(AppendNodes(stop));
    for (const Plan::Output& output : plan_.outputs) {
      Response::Output decided, described;
      Encode(output, decided);
      if (output.after_node != kNone) {
        described.set_after_node(output.after_node);
      }
      described.set_optimizer_seconds(output.optimizer_seconds);
      RETURN_IF_ERROR(Append(Response::kOutputsFieldNumber, Serialized(decided),
                             Serialized(described)));
    }
    if (plan_.pipeline)
      RETURN_IF_ERROR(AppendPipeline(*plan_.pipeline, mesh, stop));
    if (plan_.microbatches > 1) {
      Hash(Response::kMicrobatchesFieldNumber,
           {absl::StrCat(plan_.microbatches)});
    }
    Response totals;
    EncodeTotals(plan_, totals);
    totals.set_fingerprint(Fingerprint(mesh));
    if (!plan_.pipeline) Encode(plan_.summary, *totals.mutable_summary());
    fingerprint_ = totals.fingerprint();
    return writer_.Append(totals);
  }

 private:
  // A message that comes in several pieces is merged, so the stages go one at a
  // time.
  absl::Status AppendPipeline(const Plan::Pipeline& pipeline,
                              const v1::ProcessMesh& mesh, const Stop& stop) {
    for (size_t i = 0; i < pipeline.stages.size(); ++i) {
      ReplyChunks chunks;
      std::atomic<int64_t> bytes = 0;
      ReplyWriter writer(chunks, bytes, kMaxPlanReplyBytes);
      PlanWriter stage(pipeline.plans[i], writer);
      RETURN_IF_ERROR(stage.Write(mesh, stop));
      Response::Pipeline::Stage message;
      Encode(pipeline.stages[i], message);
      const std::string plan = absl::StrJoin(std::exchange(chunks, {}), "");
      const std::string prefix =
          FieldPrefix(Response::Pipeline::Stage::kPlanFieldNumber, {plan});
      const std::string rest = Serialized(message);
      Hash(Response::kPipelineFieldNumber, {stage.fingerprint_, rest});
      RETURN_IF_ERROR(writer_.AppendField(
          Response::kPipelineFieldNumber,
          {FieldPrefix(Response::Pipeline::kStagesFieldNumber,
                       {prefix, plan, rest}),
           prefix, plan, rest}));
    }
    Response::Pipeline decided, described;
    Encode(pipeline, decided);
    if (plan_.idle_seconds > 0)
      described.set_bubble(plan_.idle_seconds / plan_.seconds());
    return Append(Response::kPipelineFieldNumber, Serialized(decided),
                  Serialized(described));
  }

  void Hash(int number, Pieces pieces) {
    hash_.Add(FieldPrefix(number, pieces));
    for (const absl::string_view piece : pieces) hash_.Add(piece);
  }

  absl::Status Append(int number, absl::string_view decided,
                      absl::string_view described) {
    Hash(number, {decided});
    return writer_.AppendField(number, {decided, described});
  }

  // Strategies are most of a plan's bytes, and nodes share them. So each is
  // serialized once, and copied between a node's other fields.
  absl::Status AppendNodes(const Stop& stop) {
    constexpr size_t kNodesPerPoll = 1024;
    constexpr int kCall = Response::Node::kNodeFieldNumber;
    std::vector<std::pair<std::string, std::string>> shared(
        plan_.placed.size());
    v1::Graph::Node message;
    for (size_t i = 0; i < plan_.nodes.size(); ++i) {
      if (i % kNodesPerPoll == 0) RETURN_IF_ERROR(stop.Check());
      const Plan::Node& node = plan_.nodes[i];
      auto& [strategy, ties] = shared[node.placed];
      if (strategy.empty()) {
        const Plan::Placed& placed = plan_.placed[node.placed];
        Response::Node decided, described;
        Encode(placed.strategy, *decided.mutable_strategy());
        Encode(placed.input_ties, *described.mutable_input_ties());
        Encode(placed.output_ties, *described.mutable_output_ties());
        described.set_scratch_bytes(static_cast<int64_t>(placed.scratch_bytes));
        shared[node.placed] = {Serialized(decided), Serialized(described)};
      }
      Encode(node.node, message);
      const std::string call = Serialized(message);
      message.Clear();
      message.set_scope(node.node.scope);
      const std::string scope = Serialized(message);
      message.Clear();
      Response::Node decided, described;
      if (node.backward_of != kNone) decided.set_backward_of(node.backward_of);
      if (node.given_for != kNone) decided.set_given_for(node.given_for);
      described.set_segment(node.segment);
      described.set_role(static_cast<Response::Role>(node.role));
      const std::string backward_of = Serialized(decided);
      Hash(Response::kNodesFieldNumber,
           {FieldPrefix(kCall, {call}), call, strategy, backward_of});
      RETURN_IF_ERROR(writer_.AppendField(
          Response::kNodesFieldNumber,
          {FieldPrefix(kCall, {call, scope}), call, scope, strategy,
           backward_of, Serialized(described), ties}));
    }
    return absl::OkStatus();
  }

  // Leaves out what only spells the mesh: its names, and ids that count from 0.
  std::string Fingerprint(v1::ProcessMesh mesh) {
    mesh.clear_dim_names();
    int counted = 0;
    while (counted < mesh.process_ids_size() &&
           mesh.process_ids(counted) == counted) {
      ++counted;
    }
    if (counted == mesh.process_ids_size()) mesh.clear_process_ids();
    return absl::BytesToHexString(Sha256(hash_.Finish() + Serialized(mesh)));
  }

  const Plan& plan_;
  ReplyWriter& writer_;
  Sha256Stream hash_;
  std::string fingerprint_;  // Once it is written.
};

// At most 1, so that a bound of 0 cannot make a metric infinite.
std::optional<double> Gap(const Plan& plan) {
  if (!plan.lower_bound_seconds.has_value()) return std::nullopt;
  const double excess = plan.seconds() - *plan.lower_bound_seconds;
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
      PlanWriter(plan, writer).Write(decoded.message.process_mesh(), stop));
  return Parts();
}

}  // namespace shardplan::server
