// A caller's own rules.
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

std::vector<CustomRuleText> Rules() {
  return {
      {.op = "project",
       .signature = "... k, k (h d) -> ... h d",
       .sizes = {{"d", 3}},
       .summed = {"k"}},
      {.op = "stats", .signature = "n c -> n c, n 1"},
      {.op = "diagonal", .signature = "n n c -> n c"},
      {.op = "blend", .signature = "...c,...c->...c", .whole = {"c"}},
      {.op = "draw", .signature = "n -> n samples", .sizes = {{"samples", 6}}},
      {.op = "total", .signature = "... ->", .summed = {"..."}},
      {.op = "fold", .signature = "(a b) -> a b"},
  };
}

TEST(CustomRuleTest, RefusesMalformedRules) {
  const std::string too_long(kMaxSignatureBytes.value + 1, 'a');
  const struct {
    CustomRuleText rule;
    absl::string_view want;
  } cases[] = {
      {{"f", "a b"},
       "got the end at column 4 of 'a b', but expected a dim, ',' or '->'"},
      {{"f", "a (b -> a"}, "got '->' at column 6"},
      {{"f", "a () -> a"}, "got ')' at column 4"},
      {{"f", "a ... -> a"}, "got '...' at column 3"},
      {{"f", "a -> ... a"}, "got '...' at column 6"},
      {{"f", "a -> a -> a"}, "got '->' at column 8"},
      {{"f", "a 2 -> a"}, "got '2' at column 3"},
      {{"f", too_long}, "but max_signature_bytes is 8192"},
      {{"f", "a -> a", {{"b", 2}}},
       "sizes: got 'b', but 'a -> a' has no such factor"},
      {{"f", "a -> a", {{"a", -2}}}, "sizes['a']: got -2"},
      {{"f", "a -> a", {}, {"b"}}, "whole: got 'b'"},
      {{"f", "a -> a", {}, {}, {"..."}}, "summed: got '...'"},
      {{"", "a -> a"}, "op: got ''"},
      {{"softmax", "a -> a"}, "cannot replace a built-in one"},
      {{"softmax_grad", "a -> a"}, "cannot replace a built-in one"},
  };
  for (const auto& c : cases) {
    ExpectRefusals({{c.rule.signature, "relu 4", c.want}}, {c.rule});
  }
  ExpectRefusals({{"a name used twice", "f 4", "op: got 'f' twice"}},
                 {{"f", "a -> a"}, {"f", "a -> a"}});
}

TEST(CustomRuleTest, StandsForAnOpThatTheReleaseLacked) {
  ExpectAnswers({{"the op", "tril 4x6[dp,tp]", "[dp,-] -> 4x6[dp,-]"},
                 {"its gradient", "tril_grad 4x6 4x6[dp,tp]",
                  "[dp,-] [dp,-] -> 4x6[dp,-]"}},
                {{"tril", "a b -> a b", {}, {"b"}}});
}

TEST(CustomRuleTest, Places) {
  ExpectAnswers(
      {
          {"leading dims pass", "project 4x6x8[dp,-,-] 8x12[-,tp]",
           "[dp,-,-] [-,tp] -> 4x6x4x3[dp,-,tp,-]"},
          {"a summed factor leaves a partial", "project 4x8[dp,tp] 8x12",
           "[dp,tp] [tp,-] -> 4x4x3[dp,-,-]sum(tp)"},
          {"no input stays partial", "project 8[-]sum(dp) 8x12",
           "[-] [-,-] -> 4x3[-,-]"},
          {"in reverse", "project 4x8 8x12 <- 4x4x3[dp,tp,-]",
           "[dp,-] [-,tp] -> 4x4x3[dp,tp,-]"},
          {"the derived gradient", "project_grad 4x8[dp,-] 8x12[-,tp] 4x4x3",
           "[dp,-] [-,tp] [dp,tp,-] -> 4x8[dp,-]sum(tp) 8x12[-,tp]sum(dp)"},
          {"part of an unknown dim may not divide", "project 8 8x?[-,tp]",
           "[-] [-,-] -> ?x3[-,-]"},
          {"what an output lacks is whole", "stats 4x6[dp,tp]",
           "[dp,-] -> 4x6[dp,-] 4x1[dp,-]"},
          {"so is a repeated factor", "diagonal 4x4x6[dp,-,tp]",
           "[-,-,tp] -> 4x6[-,tp]"},
          {"and a listed one", "blend 4x1x6[dp,-,tp] 2x6[tp,-]",
           "[dp,-,-] [tp,-] -> 4x2x6[dp,tp,-]"},
          {"and one that only outputs have", "draw 4 <- 4x6[dp,tp]",
           "[dp] -> 4x6[dp,-]"},
          {"leading dims can be summed", "total 4x6[dp,tp]",
           "[dp,tp] -> []sum(dp)sum(tp)"},
      },
      Rules());
}

TEST(CustomRuleTest, RefusesCalls) {
  ExpectRefusals(
      {
          {"a size that does not divide", "project 8 8x10",
           "inputs[1].shape: got [8, 10], but project needs [8, 9]"},
          {"a wrong rank", "stats 4",
           "inputs[0].shape: got [4], but stats needs rank 2"},
          {"an unsettled factor", "fold 12",
           "got no size for factor 'a' of fold"},
          {"an attribute", "stats 4x6 axis=1", "stats takes no attributes"},
          {"a missing gradient", "stats_grad 4x6 4x6",
           "stats_grad takes (x0, out0_grad, out1_grad)"},
      },
      Rules());
}

}  // namespace
}  // namespace shardplan
