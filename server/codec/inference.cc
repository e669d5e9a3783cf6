#include "server/codec/inference.h"

#include <utility>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "server/codec/attrs.h"
#include "server/codec/cost.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

using ::google::protobuf::RepeatedPtrField;

static_assert(static_cast<int>(ObligationKind::kMaskLookup) ==
                  v1::Obligation::MASK_LOOKUP &&
              static_cast<int>(ObligationKind::kRouteTokens) ==
                  v1::Obligation::Kind_MAX);

absl::Status AddCustomRule(const v1::CustomRule& message, RuleBook& rules) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  CustomRuleText text = {
      .op = message.op(),
      .signature = message.signature(),
      .whole = {message.whole().begin(), message.whole().end()},
      .summed = {message.summed().begin(), message.summed().end()}};
  for (const auto* entry : SortedEntries(message.sizes())) {
    text.sizes.emplace_back(entry->first, entry->second);
  }
  return rules.AddCustomRule(text);
}

void EncodeTensors(const TensorSpecs& tensors,
                   RepeatedPtrField<v1::TensorSpec>& messages) {
  messages.Reserve(static_cast<int>(tensors.size()));
  for (const TensorSpec& tensor : tensors) Encode(tensor, *messages.Add());
}

// A Strategy and an InferSpmdResponse have these fields in common.
template <typename Message>
void EncodeAnswer(const Answer& answer, Message& message) {
  EncodeTensors(answer.inputs, *message.mutable_inputs());
  EncodeTensors(answer.outputs, *message.mutable_outputs());
  for (const auto& [kind, mesh_dims] : answer.obligations) {
    v1::Obligation& obligation = *message.add_obligations();
    obligation.set_kind(static_cast<v1::Obligation::Kind>(kind));
    for (const int mesh_dim : mesh_dims) obligation.add_mesh_dims(mesh_dim);
  }
}

template <typename Message>
void EncodePriced(const PricedAnswer& priced, Message& message) {
  EncodeAnswer(priced.answer, message);
  for (int i = 0; i < message.obligations_size(); ++i) {
    v1::Obligation& obligation = *message.mutable_obligations(i);
    for (const SizedExchange& sized : priced.exchanges) {
      if (sized.owed != priced.answer.obligations[i].kind) continue;
      v1::Obligation::Exchange& exchange = *obligation.add_exchanges();
      exchange.set_kind(static_cast<v1::Reshard::Step::Kind>(sized.kind));
      exchange.set_what(std::string(sized.what));
      exchange.set_bytes(sized.local_bytes);
    }
    if (obligation.kind() == v1::Obligation::KERNEL_COMMUNICATES ||
        obligation.exchanges_size() > 0) {
      Encode(priced.obligation_costs[i], *obligation.mutable_cost());
    }
  }
  for (const Reshard& reshard : priced.reshards) {
    Encode(reshard, *message.add_reshards());
  }
  Encode(priced.cost, *message.mutable_cost());
}

}  // namespace

absl::Status Decode(const v1::InferSpmdRequest& request,
                    const ProcessMesh& mesh, OpQuery& query) {
  using Request = v1::InferSpmdRequest;
  if (!Request::Direction_IsValid(request.direction())) {
    return UnknownValue("direction", request.direction(),
                        Request::Direction_MAX);
  }
  if (request.direction() == Request::REVERSE) {
    query.direction = Direction::kReverse;
  }
  RETURN_IF_ERROR(
      DecodeTensors("inputs", request.inputs(), mesh, query.inputs));
  RETURN_IF_ERROR(
      DecodeTensors("outputs", request.outputs(), mesh, query.outputs));
  return request.has_attrs() ? DecodeAttrs(request.attrs(), query.attrs)
                             : absl::OkStatus();
}

absl::Status DecodeCustomRules(const RepeatedPtrField<v1::CustomRule>& messages,
                               RuleBook& rules) {
  for (int i = 0; i < messages.size(); ++i) {
    const absl::Status status = AddCustomRule(messages[i], rules);
    if (!status.ok()) return Within(Indexed("custom_rules", i), status);
  }
  return absl::OkStatus();
}

absl::StatusOr<Policy> DecodePolicy(v1::Policy policy, Policy unspecified) {
  switch (policy) {
    case v1::POLICY_UNSPECIFIED:
      return unspecified;
    case v1::PROPAGATE:
      return Policy::kPropagate;
    case v1::CHEAPEST:
      return Policy::kCheapest;
    default:
      return UnknownValue("policy", policy, v1::Policy_MAX);
  }
}

absl::StatusOr<Pricing> DecodePricing(const v1::Cluster& cluster_message,
                                      const v1::ProcessMesh& mesh_message,
                                      const ProcessMesh& mesh,
                                      const Stop& stop) {
  ASSIGN_OR_RETURN(Cluster cluster, DecodeCluster(cluster_message, mesh));
  const auto& names = mesh_message.dim_names();
  return Pricing{std::move(cluster),
                 PlacementText({names.begin(), names.end()}), stop};
}

void Encode(const Answer& answer, v1::InferSpmdResponse& response) {
  EncodeAnswer(answer, response);
}

void Encode(const ExplainedAnswer& answer, v1::InferSpmdResponse& response) {
  EncodePriced(answer.priced, response);
  response.set_explanation(answer.explanation);
}

void Encode(const PricedAnswer& priced, v1::Strategy& strategy) {
  EncodePriced(priced, strategy);
}

}  // namespace shardplan::server
