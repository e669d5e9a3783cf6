#include "core/inference/infer.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/base/errors.h"
#include "core/base/status_macros.h"
#include "core/inference/explain.h"
#include "core/inference/input_reshards.h"
#include "core/inference/ranking.h"

namespace shardplan {
namespace {

absl::StatusOr<Signature> SignatureOf(const Rule& rule, const OpQuery& query) {
  if (query.direction == Direction::kReverse && query.outputs.empty()) {
    return Invalid("outputs: got none, but REVERSE follows their placements");
  }
  return ApplyRule(rule, query.inputs, query.outputs, query.attrs);
}

// Only a graph's plan can tell its caller that an operand needs no values, so
// here every one counts.
absl::StatusOr<Signature> PriceableSignatureOf(const Rule& rule,
                                               const OpQuery& query) {
  ASSIGN_OR_RETURN(Signature signature, SignatureOf(rule, query));
  RETURN_IF_ERROR(CheckPriceable(signature, query.inputs));
  for (Operand& input : signature.inputs) input.shape_only = false;
  return signature;
}

Strategy Follow(const Signature& signature, const ProcessMesh& mesh,
                const OpQuery& query) {
  const bool forward = query.direction == Direction::kForward;
  return Propagate(signature, mesh, query.direction,
                   forward ? query.inputs : query.outputs);
}

// Ranks and prices the strategies of one query, within one limit on work. All
// arguments must outlive it, and the sizes pass CheckPriceable.
class Pricer {
 public:
  Pricer(const Rule& rule, const ProcessMesh& mesh, const OpQuery& query,
         const Signature& signature, const Pricing& pricing)
      : rule_(rule),
        query_(query),
        text_(pricing.text),
        meter_("process_mesh", kMaxStrategyWork, pricing.stop),
        op_{signature, mesh, pricing.cluster, meter_} {
    if (query.direction == Direction::kForward) {
      reshards_.emplace(signature, query.inputs, mesh, pricing.cluster, meter_);
    }
  }

  // At least one, and at most `count`.
  absl::StatusOr<std::vector<Strategy>> Cheapest(size_t count) {
    if (reshards_) {
      return RankForward(op_, query_.inputs, *reshards_,
                         Follow(op_.signature, op_.mesh, query_), count);
    }
    ASSIGN_OR_RETURN(std::vector<Strategy> strategies,
                     RankReverse(op_, query_.outputs, count));
    if (strategies.empty()) return BlameOutput();
    return strategies;
  }

  absl::StatusOr<PricedAnswer> PriceOf(const Strategy& strategy) {
    const size_t operands = query_.inputs.size() + op_.signature.outputs.size();
    meter_.Add(kWorkPerPricedOperand * static_cast<int64_t>(operands));
    RETURN_IF_ERROR(meter_.Check());
    std::vector<Reshard> reshards;
    if (reshards_) {
      ASSIGN_OR_RETURN(reshards, reshards_->For(strategy));
    }
    return Price(op_.signature, strategy, query_.inputs, std::move(reshards),
                 op_.mesh, op_.cluster);
  }

 private:
  static constexpr int64_t kWorkPerPricedOperand = 16;

  absl::StatusOr<bool> CanProduce(absl::Span<const TensorSpec> outputs) {
    ASSIGN_OR_RETURN(const std::vector<Strategy> found,
                     RankReverse(op_, outputs, /*count=*/1));
    return !found.empty();
  }

  // The error about the first output that no strategy produces together with
  // those before it.
  absl::Status BlameOutput() {
    const absl::Span<const TensorSpec> outputs = query_.outputs;
    size_t met = 0;  // So many leading outputs can be produced; `unmet` cannot.
    for (size_t unmet = outputs.size(); unmet - met > 1;) {
      const size_t middle = (met + unmet) / 2;
      ASSIGN_OR_RETURN(const bool fits, CanProduce(outputs.first(middle)));
      (fits ? met : unmet) = middle;
    }
    TensorSpecs alone(met, {.absent = true});
    alone.push_back(outputs[met]);
    ASSIGN_OR_RETURN(const bool fits_alone, CanProduce(alone));
    return absl::FailedPreconditionError(absl::StrCat(
        Indexed("outputs", met), ": got ", text_.Format(outputs[met].dist_attr),
        ", but no strategy of ", rule_.op, " produces it",
        fits_alone ? " together with the outputs before it" : ""));
  }

  const Rule& rule_;
  const OpQuery& query_;
  const PlacementText& text_;
  WorkMeter meter_;
  const RankedOp op_;
  std::optional<InputReshards> reshards_;  // None in REVERSE.
};

}  // namespace

absl::StatusOr<Answer> Infer(const Rule& rule, const ProcessMesh& mesh,
                             const OpQuery& query) {
  const absl::StatusOr<Signature> signature = SignatureOf(rule, query);
  if (!signature.ok()) return signature.status();
  return Place(*signature, Follow(*signature, mesh, query), query.inputs);
}

absl::StatusOr<ExplainedAnswer> InferPriced(const Rule& rule,
                                            const ProcessMesh& mesh,
                                            const OpQuery& query, Policy policy,
                                            bool explain,
                                            const Pricing& pricing) {
  ASSIGN_OR_RETURN(const Signature signature,
                   PriceableSignatureOf(rule, query));
  Pricer pricer(rule, mesh, query, signature, pricing);
  Strategy strategy;
  if (policy == Policy::kPropagate) {
    strategy = Follow(signature, mesh, query);
  } else {
    ASSIGN_OR_RETURN(std::vector<Strategy> cheapest, pricer.Cheapest(1));
    strategy = std::move(cheapest.front());
  }
  ExplainedAnswer answer;
  ASSIGN_OR_RETURN(answer.priced, pricer.PriceOf(strategy));
  if (explain) {
    answer.explanation =
        Explain({rule, mesh, query, signature, policy, strategy, answer.priced},
                pricing.text);
  }
  return answer;
}

absl::StatusOr<StrategyList> ListStrategies(const Rule& rule,
                                            const ProcessMesh& mesh,
                                            const OpQuery& query, int64_t limit,
                                            const Pricing& pricing) {
  if (limit < 0) {
    return Invalid("limit: got ", limit,
                   ", but a limit is positive, or 0 for the most allowed");
  }
  ASSIGN_OR_RETURN(const Signature signature,
                   PriceableSignatureOf(rule, query));
  const int64_t operands =
      std::ssize(query.inputs) + std::ssize(signature.outputs);
  const auto most = static_cast<size_t>(
      std::min({limit == 0 ? kMaxStrategies.value : limit, kMaxStrategies.value,
                kMaxListedOperands.value / std::max<int64_t>(operands, 1)}));

  Pricer pricer(rule, mesh, query, signature, pricing);
  ASSIGN_OR_RETURN(std::vector<Strategy> strategies, pricer.Cheapest(most + 1));
  StrategyList list = {.truncated = strategies.size() > most};
  if (list.truncated) strategies.pop_back();
  list.strategies.reserve(strategies.size());
  for (const Strategy& strategy : strategies) {
    ASSIGN_OR_RETURN(PricedAnswer priced, pricer.PriceOf(strategy));
    list.strategies.push_back(std::move(priced));
  }
  return list;
}

}  // namespace shardplan
