// The CLI, given files of JSON requests.
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "shardplan/client.h"
#include "tests/client/cli/cli_fixture.h"
#include "tests/client/mock_server.h"

namespace shardplan {
namespace {

using ::absl::StrCat;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

const Words kInferJson = {"infer", "-", "--json"};

std::string Elu(absl::string_view fields) {
  return StrCat(R"({"op":"elu","process_mesh":{"shape":[2]},)", fields, "}");
}

std::string Request(int size) {
  return Elu(StrCat(R"("inputs":[{"shape":[)", size,
                    R"(],"dist_attr":{"dims_mapping":[0]}}])"));
}

std::string Answer(int size) {
  const std::string tensor =
      StrCat(R"([{"shape":[")", size,
             R"("],"dist_attr":{"dims_mapping":[0]},"dtype":"float32"}])");
  return StrCat(R"({"inputs":)", tensor, R"(,"outputs":)", tensor, "}");
}

std::vector<std::string> Lines(absl::string_view text) {
  return absl::StrSplit(text, '\n', absl::SkipEmpty());
}

TEST_F(CliTest, ReadsEveryLayout) {
  const std::string bom = "\xef\xbb\xbf";
  const std::string pretty =
      "{\r\n\"op\": \"elu\",\r\n\r\n\"processMesh\": {\"shape\": [2]},\r\n"
      "\"inputs\": [\r\n"
      "{\"shape\": [\"4\"], \"distAttr\": {\"dimsMapping\": [0]}}\r\n]}\r\n";
  const struct {
    absl::string_view why;
    std::string given;
    std::vector<std::string> want;
  } kCases[] = {
      {"no final newline", Request(4), {Answer(4)}},
      {"pretty-printed on Windows", bom + pretty, {Answer(4)}},
      {"JSON Lines",
       StrCat(Request(4), "\n", Request(6), "\n"),
       {Answer(4), Answer(6)}},
      {"blank lines and CRLF",
       StrCat("\r\n", Request(4), "\r\n \t\r\n  ", Request(6), "\r\n\r\n"),
       {Answer(4), Answer(6)}},
      {"two files joined",
       StrCat(bom, Request(4), "\n", bom, Request(6)),
       {Answer(4), Answer(6)}},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const ProcessResult result = Cli(kInferJson, c.given);
    EXPECT_EQ(result.exit_code, 0) << result.err;
    EXPECT_EQ(Lines(result.out), c.want);
  }
}

TEST_F(CliTest, RefusesWhatItCouldMisread) {
  const struct {
    absl::string_view why;
    std::string given, want;
  } kCases[] = {
      {"nothing", " \n", "<stdin>: holds no request"},
      {"UTF-16", std::string("\xff\xfe{\0}\0", 6), "UTF-16"},
      {"UTF-16 without a mark", std::string("\0{\0}", 4), "UTF-16"},
      {"Latin-1", "{\"op\":\"caf\xe9\"}", "non UTF-8"},
      {"a list of requests", StrCat("[", Request(4), "]"), "one per line"},
      {"a missing comma", "\n{\n  \"op\": \"elu\"\n  \"inputs\": []\n}",
       "<stdin>:4:3: Expected , or }"},
      {"two pretty-printed requests", "{\n}\n{\n}",
       "<stdin>:3:1: Expected the end"},
      {"endless nesting", std::string(100000, '['), "lists nest too deeply"},
      {"a null deep in a large request",
       Elu(StrCat(std::string(1 << 20, ' '), R"("inputs":[{"shape":[null]}])")),
       "inputs[0].shape[0]: expected one int64, got null"},
      {"nesting after brackets in a string",
       StrCat(R"({"op":"\")", std::string(200, ']'), R"(","inputs":)",
              std::string(200, '[')),
       "lists nest too deeply"},
      {"brackets in a string do not nest",
       Elu(StrCat(R"("a)", std::string(200, '['), R"(":1)")),
       "got the field 'a[["},
      {"a comment", "// elu\n{\n}", "<stdin>:1: Expected a value, at '// elu'"},
      {"a file cut short", "{\n  \"op\": \"elu\",\n  \"inputs\": [",
       "<stdin>:3:"},
      {"a misspelt field", Elu(R"("inputs":[{"shap":[4]}])"),
       "inputs[0]: got the field 'shap', but expected any of shape, "},
      {"a lower-case enum", Elu(R"("direction":"reverse")"), "direction"},
      {"nested lists",
       Elu(R"("inputs":[{"dist_attr":{"dims_mapping":[[0],[]]}}])"),
       "<stdin>:1: inputs[0].dist_attr.dims_mapping[0]: expected one int32, "
       "got a list"},
      {"lists for objects",
       Elu(R"("inputs":[{"dist_attr":{"multi_dims_mapping":[[0]]}}])"),
       "multi_dims_mapping[0]: expected an object with any of {mesh_dims}"},
      {"a null size", Elu(R"("inputs":[{"shape":[null,4]}])"),
       "inputs[0].shape[0]: expected one int64, got null"},
      {"a null operand", Elu(R"("inputs":[null,{"shape":[4]}])"),
       "inputs[0]: expected an object"},
      {"a repeated key", Elu(R"("inputs":[{"shape":[4],"shape":[6]}])"),
       "'shape' is already set"},
      {"two spellings", Elu(R"("processMesh":{"shape":[2]})"),
       "process_mesh: given twice"},
      {"a rounded integer", Elu(R"("attrs":{"alpha":[9007199254740993]})"),
       "attrs.alpha: 9007199254740993 would be rounded"},
      {"controls in a key", Elu(R"("\u001b[2J":1)"), R"(\x1b[2J)"},
      {"controls in an op",
       R"({"op":"\u001b[2J","process_mesh":{"shape":[2]}})", "NOT_FOUND"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const ProcessResult result = Cli({"infer", "-"}, c.given);
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_EQ(result.out, "");
    EXPECT_THAT(result.err, StartsWith("shardplan: <stdin>:"));
    EXPECT_THAT(result.err, HasSubstr(c.want));
    EXPECT_THAT(result.err, Not(HasSubstr("\x1b")));
  }
}

TEST_F(CliTest, PointsAtTheFieldAtFault) {
  const std::string good = R"({
"processMesh": {"shape": [2], "dim_names": ["a,]}\"b"]},
"cluster": {"links": [{"bytes_per_second": 50e9,
                       "latency_seconds": 20e-6}],
  "flops_per_second": 700e12,
  "memory_bytes_per_second": 3e12},
"policy": "CHEAPEST",
"custom_rules": [{"op": "f", "signature": "a -> a", "sizes": {"a": 8}}],
"graph": {
  "inputs": [{"name": "x", "parameter": false, "tensor": {"shape": [8]}}],
  "nodes": [
    {"op": "elu", "inputs": ["x"], "outputs": ["y"], "attrs": {"alpha": 1}},
    {"op": "relu",
     "inputs": ["y"], "outputs": ["z"]}],
  "outputs": [{"name": "z"}]}})";
  ASSERT_EQ(Cli({"plan", "-"}, good).err, "");
  // A field's name has its unit, and a stored request may mean any rate.
  const std::string toy =
      absl::StrReplaceAll(good, {{"50e9", "1"}, {"20e-6", "2"}, {"e12", ""}});
  EXPECT_EQ(Cli({"plan", "-"}, toy).err, "");
  const struct {
    absl::string_view from, to, want;
  } kCases[] = {
      {"[2]", "[2, \"two\"]",
       R"(2:30: process_mesh.shape[1]: expected one int64, got "two")"},
      {"[8]", "[8.5]",
       "10:69: graph.inputs[0].tensor.shape[0]: expected one int64, got 8.5"},
      {"50e9", "\"50GB/s\"",
       "3:24: cluster.links[0].bytes_per_second: expected a number without a "
       "unit, got \"50GB/s\""},
      {"CHEAPEST", "cheapest",
       "7:1: policy: expected one of POLICY_UNSPECIFIED, PROPAGATE, CHEAPEST, "
       "got \"cheapest\""},
      {"false", "0",
       "10:28: graph.inputs[0].parameter: expected true or false, got 0"},
      {"\"relu\"", "5", "13:6: graph.nodes[1].op: expected one string, got 5"},
      {"\"a\": 8", "\"a\": true",
       "8:63: custom_rules[0].sizes.a: expected one int64, got true"},
      {"{\"alpha\": 1}", "1",
       "12:54: graph.nodes[0].attrs: expected an object, got 1"},
      {R"("inputs": ["y"])", R"("input": ["y"])",
       "14:6: graph.nodes[1]: got the field 'input'"},
      {R"("inputs": ["y"])", R"("op": "elu")", "14:6: Repeated map key: 'op'"},
      // The server finds these.
      {"\"relu\"", "\"rleu\"", "13:6: graph.nodes[1].op: "},
      {R"("inputs": ["y"])", R"("inputs": ["w"])",
       "14:17: graph.nodes[1].inputs[0]: "},
      {"[2]", "[0]", "2:27: process_mesh.shape[0]: "},
  };
  for (const auto& c : kCases) {
    const std::string given = absl::StrReplaceAll(good, {{c.from, c.to}});
    EXPECT_THAT(Cli({"plan", "-"}, given).err,
                StartsWith(StrCat("shardplan: <stdin>:", c.want)));
  }
}

TEST_F(CliTest, EveryCommandPointsAtTheFieldAtFault) {
  const std::string mesh = "\n\"process_mesh\": {\"shape\": [0]}}";
  const std::string op = R"({"op": "elu",)";
  for (const std::string command : {"infer", "reshard", "locate"}) {
    EXPECT_THAT(Cli({command, "-"}, (command == "infer" ? op : "{") + mesh).err,
                StartsWith("shardplan: <stdin>:2:28: process_mesh.shape[0]"));
  }
  EXPECT_THAT(Cli({"strategies", "-"}, "{\"request\": " + op + mesh + "}").err,
              StartsWith("shardplan: <stdin>:2:28: request.process_mesh"));
}

TEST_F(CliTest, PlacedOutputsNeedADirection) {
  const std::string operands =
      R"("inputs":[{"shape":[4]}],)"
      R"("outputs":[{"shape":[4],"dist_attr":{"dims_mapping":[0]}}])";
  EXPECT_THAT(Cli({"infer", "-"}, Elu(operands)).err,
              HasSubstr("<stdin>:1: outputs[0]: got a placement"));
  EXPECT_EQ(
      Cli({"infer", "-"}, Elu(operands + R"(,"direction":"FORWARD")")).err, "");
}

TEST_F(CliTest, AnswersAroundFailedLines) {
  const std::string input = StrCat(
      "{\"op\":\n", Request(4), "\n\n",
      R"({"op":"elo","process_mesh":{"shape":[2]}})", "\n", Request(6), "\n");
  const ProcessResult result = Cli(kInferJson, input);
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(
      Lines(result.out),
      ElementsAre(
          StartsWith(R"({"error":{"code":3,"message":"\u003cstdin\u003e:1:)"),
          Answer(4),
          StartsWith(R"({"error":{"code":5,"message":"\u003cstdin\u003e:4:)"),
          Answer(6)));
  EXPECT_THAT(Lines(result.err),
              ElementsAre(StartsWith("shardplan: <stdin>:1:"),
                          StartsWith("shardplan: <stdin>:4:"),
                          "shardplan: 2 of 4 requests failed"));
}

TEST_F(CliTest, HeadsEachAnswerWithItsFileAndLine) {
  const std::string path =
      StrCat(testing::TempDir(), "requests-", getpid(), ".jsonl");
  std::ofstream(path) << Request(4) << "\n\n" << Request(6) << "\n";
  const ProcessResult result = Cli({"infer", path});
  std::remove(path.c_str());
  EXPECT_EQ(result.exit_code, 0) << result.err;
  EXPECT_THAT(Lines(result.out),
              ElementsAre(path + ":1: elu on 2", "  in   x    4[0]",
                          "  out  out  4[0]", path + ":3: elu on 2",
                          "  in   x    6[0]", "  out  out  6[0]"));
}

TEST_F(CliTest, AnswersMoreLinesThanABatchHolds) {
  const auto info = Client(address()).GetServerInfo();
  ASSERT_TRUE(info.ok()) << info.status();
  std::string input;
  std::vector<std::string> want;
  for (int i = 0; i <= info->limits().at("max_batch_items"); ++i) {
    absl::StrAppend(&input, Request(i + 2), "\n");
    want.push_back(Answer(i + 2));
  }
  const ProcessResult result = Cli(kInferJson, input);
  EXPECT_EQ(result.exit_code, 0) << result.err;
  EXPECT_EQ(Lines(result.out), want);
}

TEST_F(CliTest, LocatesOnAMeshWithItsOwnProcessIds) {
  const ProcessResult result = Cli({"locate", "-"}, R"({
    "process_mesh": {"shape": [2], "process_ids": [7, 5]},
    "tensor": {"shape": [3], "dist_attr": {"dims_mapping": [0]}}
  })");
  EXPECT_EQ(result.exit_code, 0) << result.err;
  EXPECT_EQ(result.out,
            "3[0] on 2\n"
            "  process  shape  block\n"
            "  7        2      [0:2]\n"
            "  5        1      [2:3]\n"
            "  groups along 0: {7,5}\n"
            "\n"
            "    0:2   2:3\n"
            "  +-----+-----+\n"
            "  | 7   | 5   |\n"
            "  +-----+-----+\n");
}

TEST(CliBatchingTest, FitsBatchesToTheServer) {
  // Each of the five requests takes 5 bytes of a batch.
  const std::string input =
      "{\"op\":\"a\"}\n{\"op\":\"b\"}\n{\"op\":\"c\"}\n{\"op\":\"d\"}\n{\"op\":"
      "\"e\"}\n";
  const struct {
    absl::string_view why;
    int max_items, max_bytes;
    absl::StatusCode fault_with_c;
    std::string want_batches;
    size_t want_lines;
    std::string want_error;
  } kCases[] = {
      {"by items", 2, 99, absl::StatusCode::kOk, "ab cd e ", 5, ""},
      {"by bytes", 99, 15, absl::StatusCode::kOk, "abc de ", 5, ""},
      {"halved until the oversized reply is alone", 99, 99,
       absl::StatusCode::kResourceExhausted, "abcde ab cde c de ", 5,
       "<stdin>:3: scripted (RESOURCE_EXHAUSTED)\nshardplan: 1 of 5"},
      {"an outage ends the run", 2, 99, absl::StatusCode::kDeadlineExceeded,
       "ab cd ", 2, "<stdin>:3 and later are unanswered"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    v1::GetServerInfoResponse info;
    (*info.mutable_limits())["max_batch_items"] = c.max_items;
    (*info.mutable_limits())["max_batch_infer_spmd_request_bytes"] =
        c.max_bytes;
    std::string batches;
    const MockServer server(
        [&](const auto& batch, v1::BatchInferSpmdResponse& reply) {
          absl::StatusCode code = absl::StatusCode::kOk;
          for (const v1::InferSpmdRequest& request : batch.requests()) {
            batches += request.op();
            if (request.op() == "c") code = c.fault_with_c;
            reply.add_results()->mutable_response();
          }
          batches += " ";
          return absl::Status(code, "scripted");
        },
        info);
    const ProcessResult result = RunCliAt(server.address(), kInferJson, input);
    EXPECT_EQ(batches, c.want_batches);
    EXPECT_EQ(Lines(result.out).size(), c.want_lines);
    EXPECT_EQ(result.exit_code, c.want_error.empty() ? 0 : 1);
    EXPECT_THAT(result.err, HasSubstr(c.want_error));
  }
}

}  // namespace
}  // namespace shardplan
