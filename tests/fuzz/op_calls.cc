// InferSpmd, BatchInferSpmd, ListStrategies, ListRules and GetServerInfo.
#include <algorithm>

#include "server/codec/wire.h"
#include "tests/fuzz/promises.h"
#include "tests/fuzz/rpc.h"

namespace shardplan::fuzz {
namespace {

using Request = v1::InferSpmdRequest;

// `answer` is an InferSpmdResponse or a Strategy.
void CheckOperands(const Request& request, const auto& answer) {
  const ProcessMesh mesh = server::DecodeMesh(request.process_mesh()).value();
  REQUIRE(answer.inputs_size() == request.inputs_size());
  for (int i = 0; i < request.inputs_size(); ++i) {
    const v1::TensorSpec& given = request.inputs(i);
    const TensorSpec needed = ValidTensor(answer.inputs(i), mesh);
    REQUIRE(needed.absent == given.absent());
    REQUIRE(std::ranges::equal(needed.shape, given.shape(), SizesMatch));
    if (!answer.reshards().empty()) {
      CheckReshard(answer.reshards(i), given, needed, mesh);
    }
  }
  for (const auto& output : answer.outputs()) ValidTensor(output, mesh);
  for (const v1::Obligation& obligation : answer.obligations()) {
    for (const int dim : obligation.mesh_dims()) {
      REQUIRE(dim >= 0 && dim < mesh.rank());
    }
    CheckCost(obligation.cost());
  }
  CheckCost(answer.cost());
}

void CheckAnswer(const Request& request, const v1::InferSpmdResponse& answer) {
  CheckOperands(request, answer);
  REQUIRE(answer.explanation().empty() != request.explain());
  REQUIRE(answer.has_cost() ==
          (request.explain() || request.policy() == v1::CHEAPEST));
}

// The list is in order, and no answer is quicker than its head.
void CheckList(const v1::ListStrategiesRequest& request,
               const v1::ListStrategiesResponse& list) {
  const Request& call = request.request();
  REQUIRE(!list.strategies().empty());
  REQUIRE(request.limit() == 0 || list.strategies_size() <= request.limit());
  double seconds = 0;
  for (const v1::Strategy& strategy : list.strategies()) {
    CheckOperands(call, strategy);
    REQUIRE(AtMost(seconds, strategy.cost().seconds()));
    seconds = strategy.cost().seconds();
  }
  if (!list.has_chosen()) return;
  CheckAnswer(call, list.chosen());
  const double least = list.strategies(0).cost().seconds();
  const double chosen = list.chosen().cost().seconds();
  if (call.policy() == v1::CHEAPEST) {
    REQUIRE(chosen == least);
  } else if (call.explain() && call.direction() != Request::REVERSE) {
    REQUIRE(AtMost(least, chosen));
  }
}

// Each item gets what it would get alone, even if it is malformed.
bool RunBatch(absl::string_view bytes) {
  v1::BatchInferSpmdResponse reply;
  if (!Call(server::HandleBatchInferSpmd, bytes, reply).ok()) return false;
  int count = 0;
  const auto compare = [&](const server::WireField& item) {
    const auto& result = reply.results(count++);
    v1::InferSpmdResponse alone;
    const absl::Status status =
        Call(server::HandleInferSpmd, item.payload.value(), alone);
    REQUIRE(status.raw_code() == result.error().code());
    REQUIRE(status.message() == result.error().message());
    REQUIRE(Bytes(alone) == Bytes(result.response()));
    return absl::OkStatus();
  };
  REQUIRE(server::ForEachField<v1::BatchInferSpmdRequest>(bytes, compare).ok());
  REQUIRE(count == reply.results_size());
  return true;
}

void CheckRules(const v1::ListRulesRequest& request,
                const v1::ListRulesResponse& reply) {
  REQUIRE(Bytes(request).empty() && !reply.rules().empty());
}

void CheckInfo(const v1::GetServerInfoRequest& request,
               const v1::GetServerInfoResponse& reply) {
  REQUIRE(Bytes(request).empty() && !reply.limits().empty());
}

constexpr Rpc kRpcs[] = {
    kRpc<Request, v1::InferSpmdResponse, server::HandleInferSpmd, CheckAnswer>,
    {TypeOf<v1::BatchInferSpmdRequest>, RunBatch},
    kRpc<v1::ListStrategiesRequest, v1::ListStrategiesResponse,
         server::HandleListStrategies, CheckList>,
    kRpc<v1::ListRulesRequest, v1::ListRulesResponse, server::HandleListRules,
         CheckRules>,
    kRpc<v1::GetServerInfoRequest, v1::GetServerInfoResponse,
         server::HandleGetServerInfo, CheckInfo>};

Texts Seeds() {
  const auto custom = FromText<Request>(R"pb(
    op: "project"
    process_mesh {
      shape: [ 2, 3 ]
      dim_names: [ "dp", "tp" ]
    }
    inputs {
      shape: [ 4, 6 ]
      dist_attr { dims_mapping: [ 0, 1 ] }
    }
    inputs {
      shape: [ 6, 8 ]
      dtype: "bfloat16"
    }
    cluster {
      links { bytes_per_second: 1e3 }
      links { latency_seconds: 1e-3 }
      flops_per_second: 1e3
    }
    policy: CHEAPEST
    explain: true
    custom_rules {
      op: "project"
      signature: "... k, k (h d) -> ... h d"
      sizes { key: "d" value: 2 }
      whole: "d"
      summed: "k"
    })pb");
  Texts seeds = {Seed(kRpcs, v1::ListRulesRequest()),
                 Seed(kRpcs, v1::GetServerInfoRequest()), Seed(kRpcs, custom)};
  int count = 0;
  for (auto& [call, answer] : CallsOfEveryOp()) {
    seeds.push_back(Seed(kRpcs, call));
    if (++count % 32 == 0) {
      v1::BatchInferSpmdRequest batch;
      for (const Request& item : {call, custom, call})
        *batch.add_requests() = item;
      seeds.push_back(Seed(kRpcs, batch));
    }
    if (count % 2 == 0) {
      *call.mutable_outputs() = answer.outputs();
      call.set_direction(Request::REVERSE);
    }
    v1::ListStrategiesRequest list;
    list.set_limit(3);
    call.set_explain(true);
    call.set_policy(count % 3 == 0 ? v1::CHEAPEST : v1::PROPAGATE);
    *list.mutable_request() = call;
    seeds.push_back(Seed(kRpcs, list));
  }
  return seeds;
}

}  // namespace

const Target kOpCalls = RpcTarget<kRpcs>(Seeds, RequestWords);

}  // namespace shardplan::fuzz
