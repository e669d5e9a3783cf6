// Elementwise, random and reducing ops.
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

TEST(UnaryTest, Places) {
  ExpectAnswers({
      {"cuts stay and partials are resolved", "mish 4x6[dp,-]sum(tp) lambda=20",
       "[dp,-] -> 4x6[dp,-]"},
      {"out_grad leads the gradient", "elu_grad 4x6[tp,-] 4x6 4x6[-,dp]",
       "[-,dp] [-,dp] [-,dp] -> 4x6[-,dp]"},
      {"a gradient is linear in out_grad", "celu_grad 4[-]sum(dp) 4[-]sum(dp)",
       "[-] [-]sum(dp) -> 4[-]sum(dp)"},
      {"a gradient without forward operands", "round_grad bfloat16:4[dp]",
       "[dp] -> bfloat16:4[dp]"},
      {"scaling is linear", "scale 4[-]sum(dp) scale=3",
       "[-]sum(dp) -> 4[-]sum(dp)"},
      {"a bias is not", "scale 4[-]sum(dp) bias=3", "[-] -> 4[-]"},
      {"nor is rounding integers", "scale int32:4[-]sum(dp) scale=0.5",
       "[-] -> int32:4[-]"},
      {"the dtype attribute", "cast 4[dp] dtype=int8", "[dp] -> int8:4[dp]"},
      {"an undefined one", "full_like float16:4[dp] value=inf",
       "[dp] -> float16:4[dp]"},
  });
}

// tests/soundness/simulator/test_promotion.py has every pair that PyTorch
// promotes.
TEST(BinaryTest, Promotes) {
  ExpectAnswers({
      {"to the wider", "add bfloat16:4 4", "[-] [-] -> 4[-]"},
      {"but not for a scalar", "add [] bfloat16:4", "[] [-] -> bfloat16:4[-]"},
      {"two 8-bit floats", "add float8_e5m2:4 float8_e4m3fn:4",
       "[-] [-] -> float16:4[-]"},
      {"an unsigned type", "add uint32:4 int8:4", "[-] [-] -> int64:4[-]"},
      {"that no integer holds", "add int64:4 uint64:4",
       "[-] [-] -> float64:4[-]"},
      {"a mask is no value", "masked_fill float16:4 4",
       "[-] [-] -> float16:4[-]"},
      {"nor is a condition", "where 4 float16:4 float16:4",
       "[-] [-] [-] -> float16:4[-]"},
      {"each gradient is like its input", "multiply_grad bfloat16:4 4 4",
       "[-] [-] [-] -> bfloat16:4[-] 4[-]"},
      {"also where it is not handed that",
       "cross_entropy_with_softmax_grad 4x6 bfloat16:4x6 4x1 soft_label=true",
       "[-,-] [-,-] [-,-] -> bfloat16:4x6[-,-]"},
  });
}

TEST(BinaryTest, Places) {
  ExpectAnswers({
      {"a size-1 dim stays whole", "multiply 4x1x6 4x4x6[-,dp,-]",
       "[-,-,-] [-,dp,-] -> 4x4x6[-,dp,-]"},
      {"its gradient is a partial sum",
       "multiply_grad 4x1x6 4x4x6 4x4x6[-,dp,-]",
       "[-,-,-] [-,dp,-] [-,dp,-] -> 4x1x6[-,-,-]sum(dp) 4x4x6[-,dp,-]"},
      {"as is that of a missing dim", "add_grad 4x6 6 4x6[dp,tp]",
       "[dp,tp] [tp] [dp,tp] -> 4x6[dp,tp] 6[tp]sum(dp)"},
      {"axis aligns the shorter operand",
       "subtract_grad 4x6 4 4x6[dp,tp] axis=0",
       "[dp,tp] [dp] [dp,tp] -> 4x6[dp,tp] 4[dp]sum(tp)"},
      {"division is linear in the dividend", "divide 4[-]sum(dp) 4[-]sum(tp)",
       "[-]sum(dp) [-] -> 4[-]sum(dp)"},
      {"unless it rounds", "divide int64:4[-]sum(dp) int64:4",
       "[-] [-] -> int64:4[-]"},
      {"integers that become floats are summed first",
       "multiply int32:4[-]sum(dp) 4", "[-] [-] -> 4[-]"},
      {"a floating sum passes an integer factor",
       "multiply int32:4 4[-]sum(dp)", "[-] [-]sum(dp) -> 4[-]sum(dp)"},
      {"a maximum resolves both kinds", "maximum 4[-]max(dp) 4[-]sum(dp)",
       "[-] [-] -> 4[-]"},
      {"comparisons are bool", "less_than 4[dp] []", "[dp] [] -> bool:4[dp]"},
      {"where has its values' dtype", "where bool:4[dp] float16:4 float16:1",
       "[dp] [dp] [-] -> float16:4[dp]"},
      {"swiglu with y", "swiglu 4x8[dp,tp] 4x8",
       "[dp,tp] [dp,tp] -> 4x8[dp,tp]"},
      {"without y the halves pair up", "swiglu 4x8[dp,tp]",
       "[dp,-] -> 4x4[dp,-]"},
      {"an absent input has no gradient", "swiglu_grad 4x8 _ 4x4[dp,tp]",
       "[dp,-] _ [dp,-] -> 4x8[dp,-] _"},
  });
}

TEST(BinaryTest, RefusesMisfits) {
  ExpectRefusals({
      {"no broadcast", "add 4x6 5",
       "inputs[1].shape: got [5], but add needs a shape that broadcasts to [4, "
       "6]"},
      {"a wrong out_grad", "add_grad 4x6 6 4x5",
       "inputs[2].shape: got [4, 5], but add_grad needs [4, 6]"},
      {"a wrong out", "elu_grad 4 5 4",
       "inputs[1].shape: got [5], but elu_grad needs [4]"},
      {"axis past the end", "add_grad 4x6 6 4x6 axis=2",
       "attrs.axis: got 2, but add_grad needs -1 to 1"},
      {"odd halves", "swiglu 4x7", "a last dim of even size"},
  });
}

TEST(RandomTest, OwesSeeds) {
  ExpectAnswers({
      {"cuts draw apart", "dropout 4x6[dp,-]",
       "[dp,-] -> 4x6[dp,-] uint8:4x6[dp,-] owes distinct_seeds(dp)"},
      {"copies draw alike", "bernoulli 4", "[-] -> 4[-] owes distinct_seeds()"},
      {"not when testing", "dropout 4[dp] is_test=true",
       "[dp] -> 4[dp] uint8:4[dp]"},
      {"nor at rate 0", "dropout 4[dp] p=0", "[dp] -> 4[dp] uint8:4[dp]"},
      {"a gradient with a mask draws nothing", "dropout_grad uint8:4 4[dp]",
       "[dp] [dp] -> 4[dp]"},
      {"one with a seed draws again", "fused_dropout_add_grad 2[tp] 4[dp]",
       "[-] [dp] -> 4[dp] 4[dp] owes distinct_seeds(dp)"},
  });
}

TEST(ReductionTest, LeavesItsKind) {
  ExpectAnswers({
      {"a legacy op reduces dim 0", "reduce_max 4x6[dp,tp]",
       "[dp,tp] -> 6[tp]max(dp)"},
      {"or all", "reduce_sum 4x6[dp,-] reduce_all=true out_dtype=6",
       "[dp,-] -> float64:[]sum(dp)"},
      {"nansum passes no partial", "nansum 4x6[dp,-]sum(tp) axis=[0]",
       "[dp,-] -> 6[-]sum(dp)"},
      {"sum", "sum 4x6[dp,tp] axis=[-1]", "[dp,tp] -> 4[dp]sum(tp)"},
      {"mean", "mean 4x6[dp,tp] axis=[0] keepdim=true",
       "[dp,tp] -> 1x6[-,tp]avg(dp)"},
      {"max over every axis", "max 4x6[dp,tp]", "[dp,tp] -> []max(dp)max(tp)"},
      {"min", "min 4[dp]", "[dp] -> []min(dp)"},
      {"prod", "prod 4x6[dp,-] axis=[1] keepdim=false reduce_all=true",
       "[dp,-] -> []prod(dp)"},
      {"any", "any 4[dp]", "[dp] -> bool:[]any(dp)"},
      {"all", "all bool:4[dp]all(tp)", "[dp]all(tp) -> bool:[]all(dp)all(tp)"},
      {"a count", "numel 5[dp]sum(tp)", "[dp] -> int64:[]sum(dp)"},
      {"a sum of bools counts", "sum bool:4[dp]", "[dp] -> int64:[]sum(dp)"},
      {"by number", "reduce_base 4[dp] axis=[] keep_dim=true reduce_type=2",
       "[dp] -> 1[-]min(dp)"},
      {"under an alias", "reduce_sum 4x6[dp,tp] dim=[0]",
       "[dp,tp] -> 6[tp]sum(dp)"},
      {"a scalar has axis 0", "sum [] axis=[0]", "[] -> []"},
      {"a maximum of short shards", "max 7[dp+tp]",
       "[dp+tp] -> []max(dp)max(tp)"},
      {"but not of 2, 2 and none", "max @2x3 7[dp+tp]", "[dp] -> []max(dp)"},
      {"an empty shard has a product",
       "prod @4 2[dp] axis=[] keepdim=false reduce_all=true",
       "[dp] -> []prod(dp)"},
      {"a norm without a root", "p_norm 4[dp] porder=1", "[dp] -> []sum(dp)"},
  });
}

TEST(ReductionTest, GathersWhatCannotCombine) {
  ExpectAnswers({
      {"unequal shards of a mean", "mean 5x4[dp,tp] axis=[0]",
       "[-,tp] -> 4[tp]"},
      {"a mean of integers", "mean int32:4[dp]", "[-] -> int32:[]"},
      {"a sum through a maximum", "max 4[-]sum(dp)", "[-] -> []"},
      {"a norm", "p_norm 4x6[dp,-]sum(tp) axis=0", "[-,-] -> 6[-]"},
      {"a logsumexp", "logsumexp 4x6[dp,tp] axis=[0]", "[-,tp] -> 6[tp]"},
      {"an index", "argmax 4x6[dp,tp] axis=1", "[dp,-] -> int64:4[dp]"},
  });
}

TEST(ReductionTest, DerivesGradients) {
  ExpectAnswers({
      {"the result is resolved",
       "max_grad 4x6[dp,tp] 4[dp]max(tp) 4[dp] axis=[1]",
       "[dp,-] [dp] [dp] -> 4x6[dp,-]"},
      {"a sum's axis may be cut", "sum_grad 4x6 4 axis=[1] <- 4x6[dp,tp]",
       "[dp,tp] [dp] -> 4x6[dp,tp]"},
      {"a mean's is avoided", "mean_grad 4x6 4 axis=[1] <- 4x6[dp,tp]",
       "[dp,-] [dp] -> 4x6[dp,-]"},
      {"reduce_all overrides axis", "sum_grad 4x6 [] axis=[1] reduce_all=true",
       "[-,-] [] -> 4x6[-,-]"},
  });
}

TEST(ReductionTest, RefusesAxes) {
  ExpectRefusals({
      {"out of range", "sum 4x6 axis=[2]",
       "attrs.axis: got axis 2, but sum needs one from -2 to 1"},
      {"repeated", "max 4x6 axis=[1,-1]", "attrs.axis: got axis 1 twice"},
  });
}

TEST(ScanTest, KeepsItsAxisWhole) {
  ExpectAnswers({
      {"other dims stay cut", "cumsum 4x6[dp,tp] axis=1",
       "[dp,-] -> 4x6[dp,-]"},
      {"a pending sum passes", "cumsum 4[-]sum(tp)",
       "[-]sum(tp) -> 4[-]sum(tp)"},
      {"flattening touches all", "cumsum 4x6[dp,tp] flatten=true",
       "[-,-] -> 24[-]"},
      {"every cut goes", "softmax 3x8[-,tp+dp]", "[-,-] -> 3x8[-,-]"},
      {"topk", "topk 4x8[dp,tp] k=3", "[dp,-] -> 4x3[dp,-] int64:4x3[dp,-]"},
      {"its gradient", "topk_grad 4x8 4x3 4x3[dp,tp] k=3",
       "[dp,-] [dp,-] [dp,-] -> 4x8[dp,-]"},
      {"indices of a stated type", "cummax 4x8[dp,tp] axis=0 dtype=int32",
       "[-,tp] -> 4x8[-,tp] int32:4x8[-,tp]"},
  });
}

TEST(OpaqueTest, KeepsAllWhole) {
  ExpectAnswers({
      {"nonzero", "nonzero 4x6[dp,tp]", "[-,-] -> int64:?x2[-,-]"},
      {"unique, flattened", "unique 4x6[dp,-] return_inverse=true",
       "[-,-] -> ?[-] _ int64:24[-] _"},
      {"along an axis",
       "unique 4x6[dp,-] axis=[1] return_index=true return_inverse=true "
       "return_counts=true dtype=int32",
       "[-,-] -> 4x?[-,-] int32:?[-] int32:6[-] int32:?[-]"},
      {"any op", "replicated 4[dp] => int64:3x2 _", "[-] -> int64:3x2[-,-] _"},
      {"any batched op", "default_data_parallel 4x6[dp,tp] 8 => 4x2",
       "[dp,-] [dp] -> 4x2[dp,-]"},
      {"a second cut must divide the batch",
       "default_data_parallel 6[dp] 6[tp] => 6", "[dp] [dp] -> 6[dp]"},
      {"unless a result has no batch", "default_data_parallel 4x6[dp,tp] => []",
       "[-,-] -> []"},
  });
}

TEST(OpaqueTest, RefusesMisfits) {
  ExpectRefusals({
      {"two axes", "unique 4x6 axis=[0,1]", "at most one entry"},
      {"no output shapes", "replicated 4",
       "outputs: got none, but replicated cannot infer their shapes"},
  });
}

}  // namespace
}  // namespace shardplan
