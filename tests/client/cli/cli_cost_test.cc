// The CLI's commands that price: reshard, strategies, infer and plan. Rates are
// round, so that each figure can be worked out by hand.
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "client/cli/json.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "shardplan/v1/graph.pb.h"
#include "tests/client/cli/cli_fixture.h"

namespace shardplan {
namespace {

using ::absl::StrCat;
using ::testing::HasSubstr;
using ::testing::Not;

const std::string kExample = SHARDPLAN_EXAMPLES "/mlp.json";

struct Case {
  absl::string_view why;
  Words given;
  std::string input;
  std::string want;
};

class CliCostTest : public CliTest {
 protected:
  void ExpectAnswers(const std::vector<Case>& cases) {
    for (const Case& c : cases) {
      SCOPED_TRACE(c.why);
      const ProcessResult result = Cli(c.given, c.input);
      EXPECT_EQ(result.exit_code, 0) << result.err;
      EXPECT_THAT(Squeeze(result.out), HasSubstr(c.want));
    }
  }

  void ExpectErrors(const std::vector<Case>& cases) {
    for (const Case& c : cases) {
      SCOPED_TRACE(c.why);
      const ProcessResult result = Cli(c.given, c.input);
      EXPECT_EQ(result.exit_code, 1);
      EXPECT_EQ(result.out, "");
      EXPECT_THAT(result.err, HasSubstr(c.want));
    }
  }
};

TEST_F(CliCostTest, Reshards) {
  const std::string mesh = "--mesh=dp=2,tp=4";
  const std::string file = R"({
    "process_mesh": {"shape": [4]},
    "tensor": {"shape": [1000000], "dist_attr": {"dims_mapping": [0]}},
    "cluster": {"links": [{"bytes_per_second": 1e9}]}
  })";
  ExpectAnswers({
      {"one link for all mesh dims",
       {"reshard", mesh, "1000x1000[dp,-]", "[-,dp]", "--links=1GB/s+1ms"},
       "",
       "1000x1000[dp,-] to 1000x1000[-,dp] on dp=2,tp=4\n"
       " step over tensor dim result sent time\n"
       " ALL_TO_ALL dp 0 -> 1 1000x1000[-,dp] 1.00 MB 2.00 ms\n"
       " total 1.00 MB 2.00 ms\n"},
      {"a link for each",
       {"reshard", mesh, "1000000[tp]", "1000000",
        "--links=1GB/s,1e+1GB/s+100us"},
       "",
       " ALL_GATHER tp 0 1000000[-] 3.00 MB 400 us\n"},
      {"a local step",
       {"reshard", mesh, "8x8", "[-,tp]"},
       "",
       " SLICE tp 1 8x8[-,tp] 0 0\n"},
      {"no step",
       {"reshard", mesh, "8[tp]", "[tp]"},
       "",
       "nothing has to move"},
      {"a file", {"reshard", "-"}, file, " total 3.00 MB 3.00 ms\n"},
      {"a flag replaces the file's links",
       {"reshard", "-", "--links=3GB/s"},
       file,
       " total 3.00 MB 1.00 ms\n"},
      {"as JSON",
       {"reshard", "-", "--json"},
       file,
       R"({"reshard":{"steps":[{"kind":"ALL_GATHER","mesh_dims":[0],)"},
  });
  ExpectErrors({
      {"a bad target",
       {"reshard", mesh, "8x8", "[dp,dp]"},
       "",
       "'8x8' to '[dp,dp]': target."},
      {"an unknown size",
       {"reshard", mesh, "?[dp]", "[-]"},
       "",
       "tensor.shape[0]"},
  });
}

TEST_F(CliCostTest, TakesADevice) {
  // Each of two devices sends 4 GB.
  const auto gather = [](const Words& flags) {
    Words words = {"reshard", "--mesh=2", "2000000000[0]", "[-]"};
    words.insert(words.end(), flags.begin(), flags.end());
    return words;
  };
  const std::string file = R"({
    "process_mesh": {"shape": [2]},
    "tensor": {"shape": [2000000000], "dist_attr": {"dims_mapping": [0]}},
    "cluster": {"links": [{"bytes_per_second": 1e9}]}
  })";
  ExpectAnswers({
      {"within a node", gather({"--device=h100", "--devices=2"}), "",
       " total 4.00 GB 13.8 ms\n"},
      {"its link", gather({"--device=h100", "--node_bandwidth=45GB/s"}), "",
       " total 4.00 GB 137 ms\n"},
      {"across nodes",
       gather({"--device=h100", "--devices_per_node=1",
               "--network_bandwidth=5GB/s"}),
       "", " total 4.00 GB 1.00 s\n"},
      {"it replaces the file's links",
       {"reshard", "-", "--device=h100"},
       file,
       " total 4.00 GB 13.8 ms\n"},
      {"--flops is its data sheet's",
       {"strategies", "matmul", "--mesh=1", "bfloat16:1000x1000",
        "bfloat16:1000x1000", "--device=h100", "--flops=1G"},
       "",
       "1. 2.50 s, all in the kernel"},
  });
  ExpectErrors({
      {"no such preset", gather({"--device=h1000"}), "",
       "cluster.hardware.device: got 'h1000', but the presets are"},
      {"another count", gather({"--device=h100", "--devices=8"}), "",
       "cluster.hardware.devices: got 8, but the mesh has 2 processes"},
      {"no device", gather({"--devices=2"}), "", "--device: got none"},
      {"raw links too", gather({"--device=h100", "--links=1GB/s"}), "",
       "--links: a device has links of its own"},
  });
}

TEST_F(CliCostTest, PricesAnOp) {
  // 2 Gflop and 12 MB whole. Cut by rows, 1 Gflop and 8 MB.
  const auto matmul = [](const char* command, const Words& flags) {
    Words words = {command, "matmul", "--mesh=tp=2", "1000x1000[tp,-]",
                   "1000x1000"};
    words.insert(words.end(), flags.begin(), flags.end());
    return words;
  };
  const std::string elu =
      R"({"op": "elu", "process_mesh": {"shape": [2]}, "inputs": [{"shape": [1000]}]})";
  const std::string one_strategy =
      StrCat(R"({"limit": 1, "request": )", elu, "}");
  ExpectAnswers({
      {"the flops decide", matmul("strategies", {"--flops=1G", "--limit=1"}),
       "",
       "matmul on tp=2: 1 strategy, and more that are no cheaper\n\n"
       "1. 1.00 s, all in the kernel\n"
       " in x 1000x1000[tp,-]\n in y 1000x1000[-,-]\n out out "
       "1000x1000[tp,-]\n"},
      {"the memory decides", matmul("strategies", {"--memory_bandwidth=1MB/s"}),
       "", "\n1. 8.00 s, all in the kernel\n"},
      {"a strategy's reshards",
       matmul("strategies", {"--flops=1G", "--links=10MB/s"}), "",
       ". 1.20 s, of which 200 ms to send 2.00 MB in 1 collective\n"
       " in x 1000x1000[-,-] must move from 1000x1000[tp,-]: ALL_GATHER over "
       "tp\n"
       " in y 1000x1000[-,tp] must move from 1000x1000[-,-]: SLICE over tp\n"},
      {"a strategy's obligations",
       {"strategies", "embedding", "--mesh=tp=2", "int64:8", "10x4[tp,-]"},
       "",
       " owes MASK_LOOKUP over tp"},
      {"one line has a limit of its own",
       {"strategies", "elu", "--mesh=2x2x2", "8x8x8"},
       "",
       ": 10 strategies, and more"},
      {"no limit",
       {"strategies", "elu", "--mesh=2x2", "8x8", "--limit=0"},
       "",
       ": 11 strategies in all\n"},
      {"in reverse",
       {"strategies", "elu", "--mesh=2", "--reverse", "8", "outputs", "8[0]"},
       "",
       "elu on 2, in reverse: 1 strategy in all\n"},
      {"infer's answer beside the list",
       {"strategies", "-", "--policy=propagate"},
       one_strategy,
       "\nPROPAGATE answers\n in x 1000[-]\n"},
      {"a file's limit",
       {"strategies", "-", "--json"},
       one_strategy,
       R"("truncated":true)"},
      {"a flag replaces it",
       {"strategies", "-", "--limit=5"},
       one_strategy,
       ": 2 strategies in all\n"},
      {"CHEAPEST cuts what PROPAGATE leaves whole",
       {"infer", "-", "--policy=cheapest", "--memory_bandwidth=1kB/s"},
       elu,
       " in x 1000[0] must move from 1000[-]: SLICE over 0\n out out 1000[0]\n"
       " takes 4.00 s, all in the kernel\n"},
      {"a view is free",
       {"infer", "transpose", "--mesh=2", "4x6", "perm=[1,0]",
        "--policy=cheapest"},
       "",
       " takes no time\n"},
      {"an explanation keeps its lines",
       matmul("infer", {"--explain", "--flops=1G"}), "",
       " Produced: out [tp,-].\n Nothing is sent, and the kernel takes 1 s."},
  });
  ExpectErrors({
      {"the operand is quoted",
       {"strategies", "elu", "--mesh=2", "?[0]"},
       "",
       "'?[0]': request.inputs[0]"},
      {"a negative limit", matmul("strategies", {"--limit=-1"}), "",
       "limit: got -1"},
      {"an unpriced request in a file",
       {"infer", "-", "--links=1GB/s"},
       elu,
       "<stdin>:1: --device, --links, --flops and --memory_bandwidth price "
       "nothing"},
  });
}

// A chain of matmuls on two processes, with the rows of x cut. Each weight is
// 4 MB, and is pinned to its entry of `mappings`.
std::string Chain(const std::vector<std::string>& mappings,
                  absl::string_view more_fields = "",
                  absl::string_view weight = "layer") {
  constexpr absl::string_view kInput =
      R"({"name": "$0", "parameter": $1, "tensor": )"
      R"({"shape": [1000, 1000], "dist_attr": {"dims_mapping": $2}}})";
  std::vector<std::string> inputs = {
      absl::Substitute(kInput, "x0", false, "[0, -1]")};
  std::vector<std::string> nodes;
  for (size_t i = 0; i < mappings.size(); ++i) {
    inputs.push_back(
        absl::Substitute(kInput, StrCat(weight, i), true, mappings[i]));
    nodes.push_back(absl::Substitute(
        R"({"op": "matmul", "inputs": ["x$0", "$1$0"], "outputs": ["x$2"]})", i,
        weight, i + 1));
  }
  return absl::Substitute(
      R"({"process_mesh": {"shape": [2], "dim_names": ["dp"]}, $0
          "cluster": {"links": [{"bytes_per_second": 1e6}], "flops_per_second": 1e9},
          "graph": {"inputs": [$1],
                    "nodes": [$2, {"op": "sum", "inputs": ["x$3"], "outputs": ["loss"]}],
                    "outputs": [{"name": "loss"}]}})",
      more_fields, absl::StrJoin(inputs, ","), absl::StrJoin(nodes, ","),
      mappings.size());
}

TEST_F(CliCostTest, SumsUpAPlan) {
  const std::string whole = "[-1, -1]";
  const std::string chain = Chain({whole, whole, whole, "[-1, 0]", whole});
  const Words propagate = {"plan", "-", "--policy=propagate"};
  ExpectAnswers({
      {"time", propagate, chain,
       "Forward pass on dp=2: 6 nodes\n"
       " step time 7.00 s: 5.00 s in kernels, 2.00 s in collectives\n"},
      {"no bound", propagate, chain, " gap not known: nothing was searched\n"},
      {"traffic, an output's too", propagate, chain,
       " ALL_GATHER dp 1 2.00 MB 2.00 s\n ALL_REDUCE dp 1 4 B 4.00 us\n"
       " total 2 2.00 MB 2.00 s\n"},
      {"a layer that differs stands alone", propagate, chain,
       "Inputs\n name count stored as\n x0 1 1000x1000[dp,-]\n\n"
       "Parameters\n name count stored as used as\n"
       " layer{0..2,4} 4 1000x1000[-,-]\n layer3 1 1000x1000[-,dp] [-,-]\n"},
      {"time by kind", propagate, chain,
       " resharding weights 2.00 MB 2.00 s\n"},
      {"memory by kind", propagate, chain,
       "Memory at its peak, at node 3: matmul\n weights 18.0 MB\n"},
      {"the time of one layer, not of its group", propagate, chain,
       " layer{0..2} 3 0 1.00 s\n layer3 1 2.00 MB 3.00 s\n"},
      {"gradients",
       {"plan", "-", "--policy=propagate"},
       Chain({whole, whole}, R"("training": {"loss": "loss"},)"),
       " ALL_REDUCE dp 3 8.00 MB 8.00 s\n"},
      {"the gap",
       {"plan", "-", "--gap=0"},
       Chain({whole}),
       " gap 0.00% above the lower bound of 1.00 s\n"},
      {"a gap in percent",
       {"plan", "-", "--gap=1%"},
       Chain({whole}),
       " above the lower bound of 1.00 s\n"},
      {"a budget", {"plan", "-", "--memory=1GiB"}, chain, " of 1.07 GB\n"},
      {"no budget",
       {"plan", kExample, "--memory=none"},
       "",
       ", with no budget\n"},
      {"names stay text", propagate, Chain({whole}, "", R"(\u001b[2J\n)"),
       R"( \x1b[2J\x0a0 1 )"},
      {"a kernel's own collectives", propagate, R"({
         "process_mesh": {"shape": [2]},
         "cluster": {"links": [{"bytes_per_second": 1e6}]},
         "graph": {
           "inputs": [
             {"name": "x", "tensor": {"shape": [1000, 1000], "dist_attr": {"dims_mapping": [-1, 0]}}},
             {"name": "y", "tensor": {"shape": [1000, 1], "dtype": "int64"}}],
           "nodes": [{"op": "c_softmax_with_cross_entropy", "inputs": ["x", "y"],
                      "outputs": ["", "loss"]}],
           "outputs": [{"name": "loss"}]}})",
       " inside c_softmax_with_cross_entropy 0 3 12.0 kB 12.0 ms\n"},
  });
  ExpectErrors({
      {"no plan fits",
       {"plan", "-", "--memory=1MB"},
       chain,
       "(FAILED_PRECONDITION)"},
      {"a gap without a search",
       {"plan", "-", "--gap=0.1"},
       Chain({whole}, R"("policy": "PROPAGATE",)"),
       "--gap needs --policy=cheapest"},
      {"a negative gap",
       {"plan", "-", "--gap=-1"},
       chain,
       "<stdin>:1: relative_gap"},
      {"two requests",
       {"plan", "-"},
       "{}\n{}\n",
       "<stdin>:2: expected the end"},
  });
}

TEST_F(CliCostTest, PlansTheExampleWithinItsBudget) {
  const ProcessResult json = Cli({"plan", kExample, "--json"});
  v1::PlanGraphResponse plan;
  ASSERT_EQ(cli::ParseJson(
                json.out, [](size_t) { return "plan"; }, plan),
            absl::OkStatus())
      << json.err;
  EXPECT_GT(plan.peak_memory_bytes(), 0);
  EXPECT_LE(plan.peak_memory_bytes(), 4e9);

  const std::string text = Squeeze(Cli({"plan", kExample}).out);
  EXPECT_THAT(text,
              HasSubstr(StrCat(" fingerprint ", plan.fingerprint(), "\n")));
  EXPECT_THAT(text,
              HasSubstr(StrCat(" total ", plan.cost().collectives(), " ")));
  EXPECT_THAT(text, Not(HasSubstr("up 1 bfloat16:8192x32768[-,-]")));
}

}  // namespace
}  // namespace shardplan
