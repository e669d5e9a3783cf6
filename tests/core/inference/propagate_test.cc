// The laws of propagation, on ops that show each one.
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

TEST(PropagateTest, Claims) {
  ExpectAnswers({
      {"a cut spreads to the other operand", "add 8x6[dp,-] 8x6",
       "[dp,-] [dp,-] -> 8x6[dp,-]"},
      {"cuts of different operands combine", "add 8x6[dp,-] 8x6[-,tp]",
       "[dp,tp] [dp,tp] -> 8x6[dp,tp]"},
      {"a cut on a size-1 dim is dropped", "relu 1x6[dp,tp]",
       "[-,tp] -> 1x6[-,tp]"},
      {"several cuts keep their order", "relu 8x6[tp+dp,-]",
       "[tp+dp,-] -> 8x6[tp+dp,-]"},
      {"a fully cut factor passes the rest on", "reshape 12[dp+tp] shape=[2,6]",
       "[dp+tp] -> 2x6[dp,tp] owes local_shape(dp+tp)"},
      {"a factor that is not fully cut stops them",
       "reshape 24[dp+tp] shape=[6,4]",
       "[dp] -> 6x4[dp,-] owes local_shape(dp)"},
      {"a follower claims nothing", "linear_v2 8x4 4x6 6[tp]",
       "[-,-] [-,-] [-] -> 8x6[-,-]"},
  });
}

TEST(PropagateTest, OrdersClaims) {
  ExpectAnswers({
      {"unreduced before reduced", "matmul 8x4[-,dp] 4x6[-,dp]",
       "[-,-] [-,dp] -> 8x6[-,dp]"},
      {"the tensor with more factors", "add 6[dp] 8x6[dp,-]",
       "[-] [dp,-] -> 8x6[dp,-]"},
      {"the longer list", "add 8x8[dp,-] 8x8[-,dp+tp]",
       "[-,dp+tp] [-,dp+tp] -> 8x8[-,dp+tp]"},
      {"the more frequent claim", "add_n 8x8[dp,-] 8x8[-,dp] 8x8[-,dp]",
       "[-,dp] [-,dp] [-,dp] -> 8x8[-,dp]"},
      {"the earlier tensor", "add 8x8[-,dp] 8x8[dp,-]",
       "[-,dp] [-,dp] -> 8x8[-,dp]"},
  });
}

TEST(PropagateTest, GrantsAndExtends) {
  ExpectAnswers({
      {"a claim takes what is left of its list",
       "add @2x2x2 8x8[dp+tp,-] 8x8[-,tp+cp]",
       "[dp+tp,cp] [dp+tp,cp] -> 8x8[dp+tp,cp]"},
      {"a second claim extends while it divides", "add 8[dp] 8[tp]",
       "[dp+tp] [dp+tp] -> 8[dp+tp]"},
      {"and not otherwise", "add 6[dp] 6[tp]", "[dp] [dp] -> 6[dp]"},
      {"uneven cuts stand", "relu @4 5[dp]", "[dp] -> 5[dp]"},
      {"so do empty shards", "sum @8 3[dp]", "[dp] -> []sum(dp)"},
      {"a mean needs equal shards", "mean 6[dp+tp]", "[dp] -> []avg(dp)"},
      {"an unknown size divides by anything", "mean @3x5 ?[dp+tp]",
       "[dp+tp] -> []avg(dp)avg(tp)"},
      {"an unknown size that another operand knows", "add ?x4[dp,-] 5x4[tp,-]",
       "[dp,-] [dp,-] -> 5x4[dp,-]"},
  });
}

TEST(PropagateTest, Nests) {
  ExpectAnswers({
      {"a minor factor needs the major one fully cut",
       "flatten 4x6[dp,tp] start_axis=0", "[dp,-] -> 24[dp]"},
      {"as it is here", "flatten 2x6[dp,tp] start_axis=0",
       "[dp,tp] -> 12[dp+tp]"},
      {"an unknown major factor never is", "flatten ?x6[dp,tp] start_axis=0",
       "[dp,-] -> ?[dp]"},
  });
}

TEST(PropagateTest, KeepsPartials) {
  ExpectAnswers({
      {"jointly", "add 4[-]sum(dp) 4[-]sum(dp)",
       "[-]sum(dp) [-]sum(dp) -> 4[-]sum(dp)"},
      {"only if every member has it", "add 4[-]sum(dp) 4", "[-] [-] -> 4[-]"},
      {"of one kind", "add 4[-]sum(dp) 4[-]avg(dp)", "[-] [-] -> 4[-]"},
      {"in the first group only", "multiply 4[-]sum(dp) 4[-]sum(dp)",
       "[-]sum(dp) [-] -> 4[-]sum(dp)"},
      {"per mesh dim, mixing SUM and AVG", "multiply 4[-]avg(dp) 4[-]sum(tp)",
       "[-]avg(dp) [-]sum(tp) -> 4[-]avg(dp)sum(tp)"},
      {"a cut has the first call on a mesh dim", "multiply 4[-]sum(dp) 4[dp]",
       "[dp] [dp] -> 4[dp]"},
      {"a linear op resolves a maximum", "multiply 4[-]max(dp) 4",
       "[-] [-] -> 4[-]"},
      {"a move keeps any kind", "transpose 4x2[-,-]prod(dp) perm=[1,0]",
       "[-,-]prod(dp) -> 2x4[-,-]prod(dp)"},
      {"also of bools", "transpose bool:4[-]all(tp) perm=[0]",
       "[-]all(tp) -> bool:4[-]all(tp)"},
      {"not through a conversion to integers", "sum 4[-]sum(dp) dtype=int64",
       "[-] -> int64:[]"},
      {"but between floating types", "sum bfloat16:4[-]sum(dp) dtype=float32",
       "[-]sum(dp) -> []sum(dp)"},
  });
}

TEST(PropagateTest, Reverses) {
  ExpectAnswers({
      {"outputs lead", "matmul 8x4[-,dp] 4x6 <- 8x6[dp,tp]",
       "[dp,-] [-,tp] -> 8x6[dp,tp]"},
      {"given partials are ignored",
       "add 4[-]sum(dp) 4[-]sum(dp) <- 4[-]sum(dp)", "[-] [-] -> 4[-]"},
      {"a dim that no input has is not cut",
       "expand 1x4 shape=[6,4] <- 6x4[dp,tp]",
       "[-,tp] -> 6x4[-,tp] owes local_shape(tp)"},
      {"an absent output asks nothing", "rms_norm 4x6x8 <- _ 4x6[dp,tp]",
       "[dp,tp,-] -> 4x6x8[dp,tp,-] 4x6[dp,tp]"},
      {"a gradient's outputs lead too",
       "matmul_grad 8x4 4x6 8x6 <- 8x4[dp,-] 4x6",
       "[dp,-] [-,-] [dp,-] -> 8x4[dp,-] 4x6[-,-]sum(dp)"},
      {"forward ignores output placements", "relu 4[dp] => 4[tp]",
       "[dp] -> 4[dp]"},
  });
}

TEST(ValidationTest, RefusesOperands) {
  ExpectRefusals({
      {"too few", "add 4", "inputs: got 1 tensor, but add takes (x, y)"},
      {"too many", "relu 4 4", "inputs: got 2 tensors, but relu takes (x)"},
      {"an empty list", "concat",
       "inputs: got 0 tensors, but concat takes (x[])"},
      {"a required one absent", "add 4 _",
       "inputs[1]: got an absent tensor, but add needs its y"},
      {"a shape that does not fit", "matmul 8x4 5x6",
       "inputs[1].shape: got [5, 6], but matmul needs [4, 6]"},
      {"no outputs to follow", "relu 4 <-", "outputs: got none"},
      {"an output that does not fit", "relu 4 <- 5[dp]",
       "outputs[0].shape: got [5], but relu needs [4]"},
      {"too many outputs", "relu 4 <- 4 4",
       "outputs[1]: got 2 results, but relu has 1"},
      {"an output that overflows", "matmul 4000000000x1 1x4000000000",
       "outputs[0].shape: got at least 9223372036854775807 elements, but "
       "max_tensor_elements"},
  });
}

TEST(ValidationTest, RefusesAttributes) {
  ExpectRefusals({
      {"unknown", "elu 4 beta=1", "attrs: got 'beta', but elu takes alpha"},
      {"an alias's spelling", "matmul 4 4 trans_x=true",
       "attrs: got 'trans_x'"},
      {"missing", "mish 4",
       "attrs.lambda: got nothing, but mish needs a value of type float"},
      {"a fraction for an integer", "softmax 4 axis=0.5",
       "attrs.axis: got 0.5, but softmax needs a value of type int"},
      {"a number for a bool", "max 4 keepdim=1", "attrs.keepdim: got 1"},
      {"an unknown dtype", "cast 4 dtype=float",
       "attrs.dtype: got 'float', but cast needs one of float32"},
      {"undefined where a dtype is required", "cast 4 dtype=undefined",
       "attrs.dtype: got 'undefined'"},
      {"both spellings", "matmul_v2 4 4 trans_x=true transpose_x=true",
       "got both transpose_x and trans_x"},
      {"a huge axis saturates", "softmax 4 axis=1e300",
       "attrs.axis: got axis 9223372036854775807, but softmax needs one from "
       "-1 to 0"},
  });
}

}  // namespace
}  // namespace shardplan
