#include "core/rules/registry.h"

#include <fstream>
#include <sstream>

#include "core/rules/signature_builder.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/rules/op_table.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

using ::testing::ElementsAre;
using ::testing::StartsWith;
using Role = Factor::Role;

TEST(RegistryTest, OffersTheNearestNames) {
  EXPECT_THAT(Ask("MatMull 4 4"),
              StartsWith("NOT_FOUND: op: got 'MatMull', but no rule has that "
                         "name; the nearest are matmul, "));
}

TEST(RegistryTest, OffersNamesThatHoldTheGivenOne) {
  EXPECT_THAT(Ask("attention 4"),
              testing::HasSubstr("the nearest are flash_attention, "));
}

TEST(RegistryTest, KnowsInPlaceTwins) {
  ExpectAnswers({
      {"in place", "reshape_ 4x6[dp,-] shape=[24]",
       "[dp,-] -> 24[dp] owes local_shape(dp)"},
      {"a gradient", "relu_grad_ 4 4[dp]", "[dp] [dp] -> 4[dp]"},
      {"out of place", "sgd 4[dp] 1 4", "[dp] [-] [dp] -> 4[dp] _"},
  });
  ExpectAnswers(
      {{"a custom rule keeps its name", "relu_ 4[dp]", "[-] -> 4[-]"}},
      {{.op = "relu_", .signature = "i -> i", .whole = {"i"}}});
  EXPECT_THAT(Ask("relu__ 4"), StartsWith("NOT_FOUND"));
}

TEST(RegistryTest, TakesEitherFormOfAGradient) {
  ExpectAnswers({
      {"ours", "amax_grad 4x6 4[dp] axis=[1]", "[dp,-] [dp] -> 4x6[dp,-]"},
      {"Paddle's", "amax_grad 4x6 4 4[dp] axis=[1] reduce_all=false",
       "[dp,-] [dp] [dp] -> 4x6[dp,-]"},
      {"as many operands as ours",
       "fused_gemm_epilogue_grad 4x6[dp,-] 6x8 _ 4x8 activation_grad=none",
       "[dp,-] [-,-] _ [dp,-] -> 4x6[dp,-] 6x8[-,-]sum(dp) 8[-]sum(dp)"},
      {"more results than ours", "masked_fill_grad 4 4 [] 4[dp]",
       "[dp] [dp] [] [dp] -> 4[dp] []sum(dp)"},
  });
  ExpectRefusals({
      {"the form with that many operands objects", "amax_grad 4x6 5 4 axis=[1]",
       "inputs[1].shape: got [5]"},
      {"neither has that many", "amax_grad 4", "takes (x, out_grad)"},
  });
}

TEST(RegistryTest, DocumentsEveryOp) {
  std::stringstream page;
  page << std::ifstream(SHARDPLAN_OPS_PAGE).rdbuf();
  EXPECT_TRUE(page.str() == OpTable()) << "Run ./dev generate.";
}

// The role of each dim of the first input.
std::vector<Role> Roles(const Rule& rule, const std::vector<Shape>& shapes,
                        const std::vector<Attr>& attrs = {}) {
  TensorSpecs inputs;
  for (const Shape& shape : shapes) inputs.push_back({.shape = shape});
  const Signature signature = ApplyRule(rule, inputs, {}, attrs).value();
  std::vector<Role> roles;
  for (const Dim dim : signature.inputs[0].dims) {
    roles.push_back(signature.factors[signature.FactorsOf(dim)[0]].role);
  }
  return roles;
}

const Rule& Builtin(absl::string_view op) { return *BuiltinRules().Find(op); }

TEST(SignatureTest, MarksSoundButUnusedCutsAsAvoided) {
  const Shape heads = {2, 3, 4, 5};
  EXPECT_THAT(Roles(Builtin("cross_entropy_with_softmax"), {{4, 8}, {4, 1}}),
              ElementsAre(Role::kPass, Role::kAvoided));
  EXPECT_THAT(
      Roles(Builtin("flash_attn"), {heads, heads, heads}),
      ElementsAre(Role::kPass, Role::kAvoided, Role::kPass, Role::kWhole));
  EXPECT_THAT(
      Roles(Builtin("flash_attn"), {heads, heads, heads}, {{"causal", true}}),
      ElementsAre(Role::kPass, Role::kWhole, Role::kPass, Role::kWhole));
  EXPECT_THAT(Roles(Builtin("max_grad"), {{4}, {}, {}}),
              ElementsAre(Role::kAvoided));
  // Without the result, a shard cannot tell whether it holds the maximum.
  EXPECT_THAT(Roles(Builtin("amax_grad"), {{4}, {}}),
              ElementsAre(Role::kWhole));
  // With it, it still cannot count the equal ones, which share the gradient.
  EXPECT_THAT(Roles(Builtin("amax_grad"), {{4}, {}, {}}),
              ElementsAre(Role::kWhole));
}

TEST(SignatureTest, ForbidsWhatARuleDoesNotDeclare) {
  const Rule forgetful = {.signature = [](const OpCall& call) {
    SignatureBuilder op(call);
    return op.Output(op.Input(0)[0]).Build();
  }};
  EXPECT_THAT(Roles(forgetful, {{4, 8}}),
              ElementsAre(Role::kPass, Role::kWhole));
}

}  // namespace
}  // namespace shardplan
