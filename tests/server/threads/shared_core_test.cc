// The core has no locks: calls share only what never changes. Many threads at
// once must get the answers that one thread gets, whoever else is cancelled.
#include <atomic>
#include <functional>
#include <latch>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/status_macros.h"
#include "gmock/gmock.h"
#include "tests/core/inference/priced_call.h"
#include "tests/core/support/model.h"

namespace shardplan {
namespace {

constexpr int kThreads = 8;

// Gives its answer as text.
using Job = std::function<absl::StatusOr<std::string>(const Stop&)>;

std::string Describe(const PricedAnswer& priced) {
  return absl::StrCat(Format(priced.answer), " ", priced.cost.seconds(), "\n");
}

absl::StatusOr<std::string> InferOps(const Stop& /*stop*/) {
  std::string text = Ask("project_grad 8x4[dp,-] 4x6[-,tp] 8x3x2",
                         {{.op = "project",
                           .signature = "... k, k (h d) -> ... h d",
                           .sizes = {{"d", 2}}}});
  // Most refuse this call, but each rule is read, and so are the near names.
  for (const Rule* rule : BuiltinRules().SortedByOp()) {
    text += Ask(absl::StrCat(rule->op, " 8x4[dp,tp]"));
  }
  return text + Ask("matmull 8x4");
}

absl::StatusOr<std::string> ListAndExplain(const Stop& stop) {
  PricedCall call("matmul @2x2x2 8x8x8[dp,tp,cp] 8x8[tp,dp]sum(cp)");
  call.pricing.stop = stop;
  ASSIGN_OR_RETURN(const StrategyList list, call.List());
  ASSIGN_OR_RETURN(const ExplainedAnswer best, call.Choose(Policy::kCheapest));
  std::string text = best.explanation;
  for (const PricedAnswer& each : list.strategies) text += Describe(each);
  return text;
}

absl::StatusOr<std::string> MoveEveryCut(const Stop& stop) {
  const ProcessMesh mesh = ProcessMesh::Create({2, 3, 4, 5}).value();
  ASSIGN_OR_RETURN(
      const Reshard reshard,
      PlanReshard(mesh, Cluster::Create(mesh).value(),
                  ParseTensor("61x62x63x64[dp,tp,cp,ep]"),
                  ParseTensor("61x62x63x64[ep+cp,-,dp,tp]").dist_attr, stop));
  std::string text;
  for (const ReshardStep& step : reshard.steps) {
    absl::StrAppend(&text, MeshText(mesh.rank()).Format(step.result), " ",
                    step.cost.seconds(), "\n");
  }
  return text;
}

absl::StatusOr<std::string> PlanTraining(const Stop& stop, Policy policy,
                                         int64_t memory_bytes) {
  Model model = {.mesh = {2, 2}, .stop = stop};
  model.query.policy = policy;
  model.cluster.memory_bytes = memory_bytes;
  model.Input("x", {8, 8}).At(Placed({{0}, {}}));
  model.Parameter("up", {8, 16}).Parameter("down", {16, 8});
  model.Node("h = matmul(x, up)").Node("a = gelu(h)");
  model.Node("y = matmul(a, down)").Node("z = add(x, y)").TrainOn("z");
  ASSIGN_OR_RETURN(const Plan plan, model.Try());
  std::string text = absl::StrCat(plan.peak_memory_bytes, "\n");
  for (const Plan::Node& node : plan.nodes) {
    text += Describe(plan.placed[node.placed].strategy);
  }
  return text;
}

std::vector<Job> Jobs() {
  using std::placeholders::_1;
  return {InferOps,
          ListAndExplain,
          MoveEveryCut,
          std::bind(PlanTraining, _1, Policy::kPropagate, 0),
          std::bind(PlanTraining, _1, Policy::kCheapest, 0),
          std::bind(PlanTraining, _1, Policy::kCheapest, 2200)};
}

// Starts `work` on all threads together, and waits for them.
void OnEveryThread(const std::function<void(int thread)>& work) {
  std::latch start(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads[i] = std::jthread([&, i] {
      start.arrive_and_wait();
      work(i);
    });
  }
}

// The threads go first, so that they also race to build the registry.
TEST(SharedCoreTest, ThreadsGetTheAnswersOfOneThread) {
  for (const Job& job : Jobs()) {
    std::vector<absl::StatusOr<std::string>> answers(kThreads);
    OnEveryThread([&](int thread) { answers[thread] = job(Stop()); });
    const absl::StatusOr<std::string> alone = job(Stop());
    ASSERT_EQ(alone.status(), absl::OkStatus());
    EXPECT_THAT(answers, testing::Each(alone));
  }
}

// The odd threads share a Stop, which lets only its first poll pass.
TEST(SharedCoreTest, CancellingSomeSearchesLeavesTheOthers) {
  const std::vector<Job> jobs = Jobs();
  for (const Job& job : absl::MakeConstSpan(jobs).subspan(1)) {
    std::atomic<int> polls = 0;
    const Stop cancel([&polls] {
      return polls++ == 0 ? absl::OkStatus() : absl::CancelledError();
    });
    std::vector<absl::StatusOr<std::string>> answers(kThreads);
    OnEveryThread([&](int thread) {
      answers[thread] = job(thread % 2 == 1 ? cancel : Stop());
    });
    const absl::StatusOr<std::string> alone = job(Stop());
    int cancelled = 0;
    for (int thread = 0; thread < kThreads; ++thread) {
      if (thread % 2 == 1 && absl::IsCancelled(answers[thread].status())) {
        ++cancelled;
      } else {
        EXPECT_EQ(answers[thread], alone);
      }
    }
    EXPECT_GE(cancelled, kThreads / 2 - 1);
  }
}

}  // namespace
}  // namespace shardplan
