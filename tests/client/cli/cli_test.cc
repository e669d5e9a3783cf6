// The CLI's commands, given by arguments.
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/cli/cli_fixture.h"

namespace shardplan {
namespace {

using ::testing::HasSubstr;

TEST_F(CliTest, NamesOperandsAndMoves) {
  const ProcessResult result = Cli({"infer", "matmul", "--mesh", "dp=4,tp=8",
                                    "64x4096[dp,tp]", "4096x1024"});
  EXPECT_EQ(result.exit_code, 0);
  EXPECT_EQ(result.err, "");
  EXPECT_EQ(result.out,
            "matmul on dp=4,tp=8\n"
            "  in   x    64x4096[dp,tp]\n"
            "  in   y    4096x1024[tp,-]        must move from 4096x1024[-,-]\n"
            "  out  out  64x1024[dp,-] sum(tp)\n");
}

TEST_F(CliTest, Answers) {
  const std::string mesh = "--mesh=dp=2,tp=2";
  const struct {
    absl::string_view why;
    Words given;
    std::string want;
  } kCases[] = {
      {"a lone number for a list attribute",
       {"infer", "sum", mesh, "8x6[dp,tp]", "axis=-1", "keepdim=true"},
       "out out 8x1[dp,-] sum(tp)\n"},
      {"the same under an in-place name",
       {"infer", "unsqueeze_", mesh, "8[dp]", "axis=0"},
       "out out 1x8[-,dp]\n"},
      {"a value that is not a number",
       {"infer", "full_like", mesh, "8[dp]", "value=nan"},
       "out out 8[dp]\n"},
      {"a dtype attribute and a scalar",
       {"infer", "sum", mesh, "dtype=float64", "8[dp]"},
       "out out float64:scalar sum(dp)\n"},
      {"a list attribute and an unknown size",
       {"infer", "reshape", mesh, "?x8[dp,tp]", "shape=[0,4,2]"},
       "out out ?x4x2[dp,tp,-]\n owes LOCAL_SHAPE over "},
      {"several cuts on an unnamed mesh",
       {"infer", "elu", "--mesh=2x2", "8x6[1+0,-]"},
       "out out 8x6[1+0,-]\n"},
      {"a partial is resolved",
       {"infer", "elu", mesh, "8 sum(tp)"},
       "in x 8[-] must move from 8[-] sum(tp)\n"},
      {"an absent operand",
       {"infer", "rms_norm", mesh, "8x6[dp,-]", "absent"},
       "in scale absent\n"},
      {"an obligation",
       {"infer", "embedding", mesh, "int64:8", "bfloat16:10x4[tp,-]"},
       "bfloat16:8x4[-,-] sum(tp)\n owes MASK_LOOKUP over tp: subtract"},
      {"reverse",
       {"infer", "elu", mesh, "--reverse", "8x6", "outputs", "8x6[-,tp]"},
       "in x 8x6[-,tp] must move from 8x6[-,-]\n"},
      {"reverse cannot cut a whole dim",
       {"infer", "swiglu", mesh, "--reverse", "8x8", "outputs", "8x4[dp,tp]"},
       "out out 8x4[dp,-] asked for 8x4[dp,tp]\n"},
      {"infer as JSON",
       {"infer", "elu", mesh, "8[tp]", "--json"},
       R"("outputs":[{"shape":["8"],"dist_attr":{"dims_mapping":[1]})"},
      {"uneven shards",
       {"locate", mesh, "10x?[dp+tp,-]"},
       " 1 2x? [3:5, :]\n 2 3x? [5:8, :]\n"},
      {"chosen processes",
       {"locate", mesh, "8[tp]", "--processes=3"},
       "block\n 3 4 [4:8]\n groups along dp: {1,3}\n groups along tp: {2,3}\n"},
      {"locate as JSON",
       {"locate", mesh, "8[tp]", "--processes=3", "--json"},
       R"({"shards":[{"process_id":"3","offset":["4"],"shape":["4"]}])"},
      {"a grid of uneven blocks",
       {"locate", mesh, "5x3[tp,dp]"},
       "\n 0:2 2:3\n +-----+-----+\n 0:3 | 0 | 2 |\n +-----+-----+\n 3:5 | 1 | "
       "3 |\n"},
      {"a grid with copies, partials and empty shards",
       {"locate", "--mesh=a=2,b=2,c=3", "2[c] sum(a)"},
       "| 0,3,6,9 | 1,4,7,10 |\n +---------+----------+\n empty on 2,5,8,11\n"
       " processes along b hold copies of their block\n"
       " processes along a hold partial values of their block\n"},
      {"all rules", {"rules"}, "\nswiglu(x, y?) -> out\n"},
      {"a second form", {"rules", "sign_grad"}, "\nor sign_grad(out_grad) ->"},
      {"a second form's operands",
       {"infer", "sign_grad", "--mesh=2", "4[0]"},
       " in out_grad 4[0]\n"},
      {"defaults", {"rules", "sum"}, " axis int[] default []\n"},
      {"a required attribute", {"rules", "reshape"}, " shape int[] required\n"},
      {"a rule as JSON",
       {"rules", "elu", "--json"},
       R"({"rules":[{"op":"elu",)"},
      {"limits", {"info"}, "\n max_reply_bytes 67108864\n"},
      {"limits as JSON", {"info", "--json"}, R"("max_reply_bytes":"67108864")"},
      {"the overview", {"--help"}, "\n locate show which block"},
      {"a command's help", {"infer", "-h"}, "\n --reverse "},
      {"help as a command", {"help", "locate"}, "\n --processes "},
      {"the version", {"--version"}, "shardplan 0."},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(c.why);
    const ProcessResult result = Cli(c.given);
    EXPECT_EQ(result.exit_code, 0) << result.err;
    EXPECT_THAT(Squeeze(result.out), HasSubstr(c.want));
  }
}

TEST_F(CliTest, SaysWhatIsWrong) {
  const std::string mesh = "--mesh=dp=2,tp=2";
  const struct {
    Words given;
    std::string want;
  } kCases[] = {
      {{}, "no command given"},
      {{"place"}, "unknown command 'place'"},
      {{"info", "--verbose"}, "Unknown command line flag 'verbose'"},
      {{"info", mesh}, "info does not take --mesh"},
      {{"locate", mesh, "8", "--reverse"}, "locate does not take --reverse"},
      {{"infer", "elu", mesh, "8", "--processes=1"},
       "does not take --processes"},
      {{"info", "--timeout=0"}, "--timeout must be positive"},
      {{"info", "now"}, "info takes no arguments"},
      {{"infer"}, "infer needs an OP or a FILE"},
      {{"infer", "elu", "8"}, "an OP needs --mesh"},
      {{"infer", "-", "--reverse"}, "one FILE and no --reverse"},
      {{"infer", "elu", mesh, "8", "--reverse"}, "--reverse needs the outputs"},
      {{"infer", "elu", mesh, "8", "outputs", "8[dp]"},
       "'8[dp]': outputs[0]: got a placement, which would be ignored"},
      {{"strategies", "elu", mesh, "8", "outputs", "8 sum(dp)"}, "--reverse"},
      {{"strategies", "elu", mesh, "8", "--flops=700"},
       "--flops: got '700', but expected a unit, as in 700T"},
      {{"plan", "-", "--gap=1"}, "--gap: got '1', but expected a percentage"},
      {{"infer", "no-such-file.json"}, "no-such-file.json: No such file"},
      {{"infer", "."}, ".: Is a directory"},
      {{"infer", "elu", "--mesh=dp:2", "8"}, "'dp:2', column 3"},
      {{"infer", "elu", mesh, "8x6[dp,pp]"}, "'8x6[dp,pp]', column 8"},
      {{"infer", "add", mesh, "8x8", "8x8[dp,dp]"}, "'8x8[dp,dp]': inputs[1]"},
      {{"infer", "sum", mesh, "8", "axis=0", "axis=0"}, "axis is given twice"},
      {{"infer", "caf\xe9", mesh, "8"},
       R"('caf\xe9', column 4: expected UTF-8)"},
      {{"info", "--\x1b[2J"}, R"('--\x1b[2J', column 3)"},
      {{"rules", "softplos"}, "softplus"},
      {{"rules", "elu", "sum"}, "at most one OP"},
      {{"locate", mesh, "8", "--links=1GB/s"}, "locate does not take --links"},
      {{"info", "--server=ipv4:x"}, "--server: got 'ipv4:x', but needs"},
      {{"info", "--tls_server_name="}, "--tls_server_name: got ''"},
      {{"health", "now"}, "health takes no arguments"},
      {{"info", "--limit=0"}, "info does not take --limit"},
      {{"infer", "elu", mesh, "8", "--flops=1T"}, "price nothing without"},
      {{"infer", "elu", mesh, "8", "--policy=best"},
       "--policy: got 'best', but expected cheapest or propagate"},
      {{"infer", "elu", mesh, "8", "--explain", "--memory=1GB"},
       "infer does not take --memory"},
      {{"strategies"}, "strategies needs an OP or a FILE"},
      {{"strategies", "elu", "8"}, "without --mesh, strategies takes one FILE"},
      {{"strategies", "-", "--reverse"}, "--reverse needs --mesh"},
      {{"reshard", mesh, "8"}, "reshard takes a TENSOR and a TARGET"},
      {{"reshard", "8[0]"}, "without --mesh, reshard reads a file"},
      {{"reshard", mesh, "8", "[dp]", "--flops=1T"}, "does not take --flops"},
      {{"reshard", mesh, "8", "[dp]", "--links=400Gb/s"},
       "--links: got '400Gb/s', but expected a positive number, then one of "
       "B/s,"},
      {{"reshard", mesh, "8", "[dp]", "--links=1GB/s,1GB/s,1GB/s"},
       "--links: got 3, but the mesh has 2 dims"},
      {{"plan"}, "plan takes one FILE"},
      {{"plan", "-", mesh}, "plan does not take --mesh"},
      {{"plan", "-", "--explain"}, "plan does not take --explain"},
      {{"plan", "-", "--memory=80"}, "--memory: got '80', but expected"},
      {{"plan", "-", "--memory=0.1B"}, "expected from 1 to 2^63 bytes"},
      {{"locate", mesh}, "locate takes one TENSOR"},
      {{"locate", "8[0]"}, "without --mesh"},
      {{"locate", mesh, "8", "--processes=1;2"}, "'1;2', column 2"},
      {{"locate", mesh, "8", "--processes=4"}, "process_ids[0]"},
  };
  for (const auto& c : kCases) {
    SCOPED_TRACE(testing::PrintToString(c.given));
    const ProcessResult result = Cli(c.given);
    EXPECT_EQ(result.exit_code, 1);
    EXPECT_EQ(result.out, "");
    EXPECT_THAT(result.err, HasSubstr(c.want));
  }
}

TEST_F(CliTest, FailsIfItsOutputIsLost) {
  const ProcessResult result =
      RunProcess({"sh", "-c", R"("$0" info "$1" >/dev/full)",
                  SHARDPLAN_CLI_PATH, "--server=" + address()});
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.err, HasSubstr("cannot write to standard output"));
}

}  // namespace
}  // namespace shardplan
