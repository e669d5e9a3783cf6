#include "server/handlers/inference.h"

#include <optional>

#include "core/base/status_macros.h"
#include "server/codec/inference.h"
#include "server/codec/placement.h"
#include "server/codec/wire.h"

namespace shardplan::server {
namespace {

// One InferSpmdRequest, decoded. It borrows from the message.
class OpRequest {
 public:
  OpRequest(const Environment& environment, const v1::InferSpmdRequest& message)
      : message_(message), rules_(environment.rules) {}

  // Must succeed before anything else is called.
  absl::Status Read(const Stop& stop, bool always_price) {
    RETURN_IF_ERROR(DecodeCustomRules(message_.custom_rules(), rules_));
    ASSIGN_OR_RETURN(rule_, rules_.Find(message_.op()));
    ASSIGN_OR_RETURN(mesh_, DecodeMesh(message_.process_mesh()));
    RETURN_IF_ERROR(Decode(message_, *mesh_, query_));
    ASSIGN_OR_RETURN(policy_,
                     DecodePolicy(message_.policy(), Policy::kPropagate));
    // A cluster is checked even where nothing is priced.
    if (always_price || wants_price() || message_.has_cluster()) {
      ASSIGN_OR_RETURN(
          pricing_, DecodePricing(message_.cluster(), message_.process_mesh(),
                                  *mesh_, stop));
    }
    return absl::OkStatus();
  }

  const Rule& rule() const { return *rule_; }

  // Fills a new `response`.
  absl::Status Answer(v1::InferSpmdResponse& response) const {
    const auto encode = [&response](const auto& answer) {
      if (answer.ok()) Encode(*answer, response);
      return answer.status();
    };
    return wants_price() ? encode(InferPriced(*rule_, *mesh_, query_, policy_,
                                              message_.explain(), *pricing_))
                         : encode(Infer(*rule_, *mesh_, query_));
  }

  // Needs `always_price`.
  absl::StatusOr<StrategyList> List(int limit) const {
    return ListStrategies(*rule_, *mesh_, query_, limit, *pricing_);
  }

 private:
  bool wants_price() const {
    return policy_ == Policy::kCheapest || message_.explain();
  }

  const v1::InferSpmdRequest& message_;
  RuleBook rules_;
  const Rule* rule_ = nullptr;
  std::optional<ProcessMesh> mesh_;
  OpQuery query_;
  Policy policy_ = Policy::kPropagate;
  std::optional<Pricing> pricing_;
};

// Also fills the response's `chosen`, if `message` asks for it. Errors are
// about the fields of `message`.
absl::StatusOr<StrategyList> ListAndChoose(
    const Environment& environment, const v1::InferSpmdRequest& message,
    int limit, const Stop& stop, v1::ListStrategiesResponse& response) {
  RETURN_IF_ERROR(CheckKnownFields(message));
  OpRequest request(environment, message);
  RETURN_IF_ERROR(request.Read(stop, /*always_price=*/true));
  if (message.policy() != v1::POLICY_UNSPECIFIED || message.explain()) {
    RETURN_IF_ERROR(request.Answer(*response.mutable_chosen()));
  }
  return request.List(limit);
}

}  // namespace

absl::StatusOr<v1::InferSpmdResponse*> Inferrer::Answer(absl::string_view bytes,
                                                        const Stop& stop) {
  if (std::ssize(bytes) > kMaxInferBytes.value) {
    return PastLimit("request", bytes.size(), "bytes", kMaxInferBytes,
                     absl::StatusCode::kResourceExhausted);
  }
  RETURN_IF_ERROR(Parse(bytes, request_));
  OpRequest request(environment_, request_);
  RETURN_IF_ERROR(request.Read(stop, /*always_price=*/false));
  response_.Clear();
  RETURN_IF_ERROR(request.Answer(response_));
  environment_.metrics.CountInference(request.rule());
  return &response_;
}

absl::StatusOr<Parts> HandleInferSpmd(const Environment& environment,
                                      absl::string_view request,
                                      const Stop& stop, ReplyWriter& writer) {
  Inferrer inferrer(environment);
  ASSIGN_OR_RETURN(const auto* const response, inferrer.Answer(request, stop));
  RETURN_IF_ERROR(writer.Append(*response));
  return Parts();
}

absl::StatusOr<Parts> HandleListStrategies(const Environment& environment,
                                           absl::string_view request,
                                           const Stop& stop,
                                           ReplyWriter& writer) {
  v1::ListStrategiesRequest message;
  RETURN_IF_ERROR(Parse(request, message));
  if (!message.has_request()) return Missing("request");
  if (message.limit() < 0) {
    return Invalid("limit: got ", message.limit(),
                   ", but needs a count, or 0 for ", kMaxStrategies.name);
  }
  v1::ListStrategiesResponse tail;
  const absl::StatusOr<StrategyList> list = ListAndChoose(
      environment, message.request(), message.limit(), stop, tail);
  if (!list.ok()) return Within("request", list.status());
  tail.set_truncated(list->truncated);

  v1::ListStrategiesResponse one_strategy;
  for (const PricedAnswer& strategy : list->strategies) {
    one_strategy.Clear();
    Encode(strategy, *one_strategy.add_strategies());
    RETURN_IF_ERROR(writer.Append(one_strategy));
  }
  RETURN_IF_ERROR(writer.Append(tail));
  return Parts();
}

}  // namespace shardplan::server
