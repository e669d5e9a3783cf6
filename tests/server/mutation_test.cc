// No request for any op makes the server do more than refuse it. Under ASan and
// UBSan this finds overflows and stray indices in the rules. To search further,
// run it with --gtest_shuffle --gtest_repeat=N, which varies the seed.
#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/server/support/messages.h"
#include "tests/server/support/request_walk.h"
#include "tests/server/support/server_fixture.h"

namespace shardplan {
namespace {

using Rule = v1::ListRulesResponse::Rule;

constexpr int kSteps = 200;
// Hard ops need more steps to find requests that are valid at all.
constexpr int kMaxSteps = 3000;
constexpr int kAcceptedPerOp = 20;
// Searches are dearer, and so take a sample of the accepted requests.
constexpr int kSearchEvery = 16;

uint64_t Seed() {
  return GTEST_FLAG_GET(shuffle)
             ? testing::UnitTest::GetInstance()->random_seed()
             : 0;
}

// A tensor has about rank ^ (mesh dims) placements.
bool IsQuickToSearch(const v1::InferSpmdRequest& request,
                     const v1::InferSpmdResponse& answer) {
  int rank = 2;
  for (const auto* tensors : {&answer.inputs(), &answer.outputs()}) {
    for (const v1::TensorSpec& tensor : *tensors)
      rank = std::max(rank, tensor.shape_size());
  }
  return std::pow(rank, request.process_mesh().shape_size()) <= 100;
}

// The first of `requests` that fails on a fresh server without being refused.
std::string FindCulprit(const std::vector<std::string>& requests) {
  const auto server = ServerProcess::Start();
  if (!server.ok()) return server.status().ToString();
  const Channel channel((*server)->address());
  for (const std::string& request : requests) {
    const absl::Status status = channel.Call(kInferSpmd, request).status();
    if (!status.ok() && !absl::IsInvalidArgument(status)) {
      return FromReply<v1::InferSpmdRequest>(request).ShortDebugString();
    }
  }
  return "none of the requests fails alone";
}

class MutationTest : public ServerFixture {
 protected:
  void ExpectAnswerOrRefusal(const char* method,
                             const google::protobuf::Message& request) const {
    const absl::Status status =
        Call(method, request.SerializeAsString()).status();
    EXPECT_TRUE(status.ok() || absl::IsInvalidArgument(status) ||
                absl::IsFailedPrecondition(status) ||
                (absl::IsResourceExhausted(status) &&
                 absl::StrContains(status.message(), "max_")))
        << method << ": " << status << "\n"
        << request.ShortDebugString();
  }

  // Takes a request that InferSpmd has answered through the other methods.
  void Search(const v1::InferSpmdRequest& request,
              const v1::InferSpmdResponse& answer) const {
    // One crash fails all later calls.
    if (HasFailure() || !IsQuickToSearch(request, answer)) return;
    v1::ListStrategiesRequest list;
    list.set_limit(3);
    *list.mutable_request() = request;
    list.mutable_request()->set_explain(true);
    ExpectAnswerOrRefusal(kListStrategies, list);
    list.mutable_request()->set_policy(v1::CHEAPEST);
    ExpectAnswerOrRefusal(kInferSpmd, list.request());
    ExpectAnswerOrRefusal(kPlanGraph, AsTrainingStep(request, answer));
    if (request.inputs().empty()) return;
    v1::PlanReshardRequest reshard;
    *reshard.mutable_process_mesh() = request.process_mesh();
    *reshard.mutable_tensor() = answer.inputs(0);
    *reshard.mutable_target() = request.inputs(0).dist_attr();
    ExpectAnswerOrRefusal(kPlanReshard, reshard);
  }

  // Takes each step of all walks in one batch.
  void Walk(std::vector<RequestWalk> walks) const {
    std::map<std::string, int> accepted;
    for (int step = 0; step < kMaxSteps && !walks.empty(); ++step) {
      std::vector<std::string> requests;
      requests.reserve(walks.size());
      for (const RequestWalk& walk : walks) {
        requests.push_back(walk.request().SerializeAsString());
      }
      const auto reply = Call(kBatchInferSpmd, BatchBytes(requests));
      ASSERT_TRUE(reply.ok())
          << reply.status() << "\nCulprit: " << FindCulprit(requests);
      const auto batch = FromReply<v1::BatchInferSpmdResponse>(reply);
      ASSERT_EQ(batch.results_size(), std::ssize(walks));
      for (int i = 0; i < batch.results_size(); ++i) {
        const auto& result = batch.results(i);
        const v1::InferSpmdRequest& request = walks[i].request();
        if (result.has_response()) {
          if (++accepted[request.op()] % kSearchEvery == 0)
            Search(request, result.response());
          ASSERT_EQ(result.response().inputs_size(), request.inputs_size())
              << request.ShortDebugString();
        } else {
          ASSERT_TRUE(absl::IsInvalidArgument(AsReply(result).status()) &&
                      result.error().message().size() < 2048)
              << result.ShortDebugString() << "\n"
              << request.ShortDebugString();
        }
        walks[i].Step(result);
      }
      if (step < kSteps) continue;
      std::erase_if(walks, [&](const RequestWalk& walk) {
        return accepted[walk.request().op()] >= kAcceptedPerOp;
      });
    }
    for (const RequestWalk& walk : walks) {
      ADD_FAILURE() << "the walk found too few valid requests for "
                    << walk.request().op();
    }
  }
};

TEST_F(MutationTest, BuiltInOps) {
  const auto catalog = FromReply<v1::ListRulesResponse>(Call(kListRules));
  ASSERT_FALSE(catalog.rules().empty());
  std::vector<RequestWalk> walks;
  for (const Rule& rule : catalog.rules()) {
    walks.emplace_back(rule, Seed() << 32 | walks.size());
  }
  Walk(std::move(walks));
  // The sample is of use only if it gets past the first checks.
  const Samples samples = Scrape();
  for (const char* method :
       {"InferSpmd", "ListStrategies", "PlanReshard", "PlanGraph"}) {
    EXPECT_GT(
        samples.Sum("shardplan_calls_total",
                    {absl::StrCat("method=\"", method, "\""), R"(code="OK")"}),
        100)
        << method;
  }
}

TEST_F(MutationTest, CustomOpsAndTheirGradients) {
  const struct {
    int inputs, outputs;
    absl::string_view text;
  } kRules[] = {
      {2, 1, "signature: '... m k, ... k n -> ... m n' summed: 'k'"},
      {2, 1,
       "signature: '... k, k (h d) -> ... h d' sizes { key: 'd' value: 2 }"},
      {2, 2, "signature: '(a b) c, b -> (c a) b, a' whole: 'c'"},
      {1, 1, "signature: 'a a 1 -> (a a) z' sizes { key: 'z' value: -1 }"},
      {1, 1, "signature: '... -> ' summed: '...'"},
      {1, 1, "signature: 'a -> (a z)' sizes { key: 'z' value: 1099511627776 }"},
  };
  constexpr int kWalksPerOp = 4;
  std::vector<RequestWalk> walks;
  for (const auto& [inputs, outputs, text] : kRules) {
    auto custom = FromText<v1::CustomRule>(text);
    custom.set_op(absl::StrCat("custom", walks.size()));
    for (const bool gradient : {false, true}) {
      const auto rule = FromText<Rule>(absl::StrCat(
          "op: '", custom.op(), gradient ? "_grad'" : "'",
          Repeat(" inputs {}", inputs + (gradient ? outputs : 0))));
      for (int i = 0; i < kWalksPerOp; ++i) {
        walks.emplace_back(rule, Seed() << 32 | walks.size(), custom);
      }
    }
  }
  Walk(std::move(walks));
}

}  // namespace
}  // namespace shardplan
