// Ops that regroup, repeat, slice or index.
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

TEST(ReshapeTest, CarriesCuts) {
  ExpectAnswers({
      {"into heads", "reshape @4x2 8x4x24[dp,-,tp] shape=[0,0,6,4]",
       "[dp,-,tp] -> 8x4x6x4[dp,-,tp,-] owes local_shape(dp+tp)"},
      {"out of heads", "reshape 8x6x4[dp,tp,-] shape=[0,-1]",
       "[dp,tp,-] -> 8x24[dp,tp] owes local_shape(dp+tp)"},
      {"through a common divisor", "reshape 4x6[dp,-] shape=[6,4]",
       "[dp,-] -> 6x4[dp,-] owes local_shape(dp)"},
      {"after the products line up again",
       "reshape 2x3x5[dp,-,tp] shape=[3,2,5]",
       "[-,-,tp] -> 3x2x5[-,-,tp] owes local_shape(tp)"},
      {"not uneven ones that merge", "reshape @4 6x4[dp,-] shape=[-1]",
       "[-,-] -> 24[-]"},
      {"not minor ones", "reshape 6x4[-,dp] shape=[8,3]", "[-,-] -> 8x3[-,-]"},
      {"not of an empty tensor", "reshape 0x4[-,dp] shape=[-1,2]",
       "[-,-] -> 0x2[-,-]"},
      {"a gradient finds its target in out_grad",
       "reshape_grad 4x6[dp,tp] 4x2x3",
       "[dp,tp] [dp,tp,-] -> 4x6[dp,tp] owes local_shape(dp+tp)"},
  });
}

TEST(ReshapeTest, HandlesUnknownSizes) {
  ExpectAnswers({
      {"copied", "reshape ?x?x8[dp,-,tp] shape=[0,0,4,2]",
       "[dp,-,tp] -> ?x?x4x2[dp,-,tp,-] owes local_shape(dp+tp)"},
      {"merged", "reshape ?x?x4x2[dp,-,tp,-] shape=[-1,8]",
       "[dp,-,tp,-] -> ?x8[dp,tp] owes local_shape(dp+tp)"},
      {"split, so that nothing says the part divides",
       "reshape ?x8[dp,tp] shape=[-1,4,8]",
       "[-,tp] -> ?x4x8[-,-,tp] owes local_shape(tp)"},
      {"copied, but out of step", "reshape 2x?x6[-,dp,-] shape=[3,0,4]",
       "[-,-,-] -> 3x?x4[-,-,-]"},
      {"settled by the target", "reshape ?x8[dp,tp] shape=[2,3,8]",
       "[dp,tp] -> 2x3x8[dp,-,tp] owes local_shape(dp+tp)"},
      {"in a gradient", "flatten_grad ?x?x4x2 ?x?x8[dp,-,tp]",
       "[dp,-,tp,-] [dp,-,tp] -> ?x?x4x2[dp,-,tp,-]"},
      {"where only the first unknown dim surely lines up",
       "reshape_grad ?x?x8 ?x?x4x2[dp,tp,-,-]",
       "[dp,-,-] [dp,-,-,-] -> ?x?x8[dp,-,-] owes local_shape(dp)"},
      {"and not even that after heads that differ",
       "reshape_grad 2x?x? 4x?x?[-,dp,-]", "[-,-,-] [-,-,-] -> 2x?x?[-,-,-]"},
  });
}

TEST(ReshapeTest, SqueezesAndUnsqueezes) {
  ExpectAnswers({
      {"a shard's size 1 must stay", "squeeze @4 4x3x1[dp,-,-]",
       "[dp,-,-] -> 4x3[dp,-] owes local_shape(dp)"},
      {"named axes need no care", "squeeze 4x1[dp,-] axis=[-1]",
       "[dp,-] -> 4[dp]"},
      {"unless one is not of size 1", "squeeze 2x1[dp,-] axis=[0]",
       "[dp,-] -> 2x1[dp,-] owes local_shape(dp)"},
      {"axes are inserted in turn", "unsqueeze 4x6[dp,tp] axis=[0,2,-1]",
       "[dp,tp] -> 1x4x1x6x1[-,dp,-,tp,-]"},
  });
}

TEST(ReshapeTest, RefusesTargets) {
  ExpectRefusals({
      {"two open sizes", "reshape 4x6 shape=[-1,-1]", "at most one -1"},
      {"another element count", "reshape 4x6 shape=[5,-1]",
       "needs as many elements as x, of shape [4, 6]"},
      {"a copy of a missing dim", "reshape 4 shape=[4,0]",
       "0 to copy one of x's 1 dims"},
      {"overflow", "reshape 4 shape=[4294967296,4294967296,4]",
       "as many elements"},
      {"an axis that a scalar lacks", "flatten [] start_axis=5",
       "attrs.start_axis: got axis 5"},
      {"unknown sizes that cannot fit", "reshape_grad 4x8 3x?x?",
       "as many elements as out_grad"},
      {"an empty range", "flatten 4x6 start_axis=1 stop_axis=0",
       "attrs.stop_axis: got 0"},
  });
}

TEST(ViewTest, Places) {
  ExpectAnswers({
      {"transposed", "transpose 2x4x6[dp,-,tp] perm=[2,0,-2]",
       "[dp,-,tp] -> 6x2x4[tp,dp,-]"},
      {"and back", "transpose_grad 6x2x4[tp,dp,-] perm=[2,0,1]",
       "[tp,dp,-] -> 2x4x6[dp,-,tp]"},
      {"expanded", "expand 4x1[dp,tp] shape=[2,-1,6]",
       "[dp,-] -> 2x4x6[-,dp,-] owes local_shape(dp)"},
      {"copies' gradients add up", "expand_grad 1x6 4x6[dp,-]",
       "[-,-] [dp,-] -> 1x6[-,-]sum(dp) owes local_shape(dp)"},
      {"y lends its cuts", "expand_as 1x6 4x6[dp,tp]",
       "[-,tp] [dp,tp] -> 4x6[dp,tp]"},
      {"repeated dims stay whole", "tile 4x6[dp,tp] repeat_times=[3,2,1]",
       "[-,tp] -> 3x8x6[-,-,tp]"},
  });
}

TEST(SliceTest, KeepsTouchedAxesWhole) {
  ExpectAnswers({
      {"ends are clamped",
       "slice 4x9[dp,tp] axes=[1] starts=[-3] ends=[9223372036854775807]",
       "[dp,-] -> 4x3[dp,-]"},
      {"a dim is dropped",
       "slice 4x9[dp,tp] axes=[0] starts=[1] ends=[2] decrease_axis=[0]",
       "[-,tp] -> 9[tp]"},
      {"backwards",
       "strided_slice 9[dp] axes=[0] starts=[-1] ends=[-99] strides=[-2]",
       "[-] -> 5[-]"},
      {"padded", "pad 4x6[dp,tp] paddings=[0,0,1,2] pad_value=0",
       "[dp,-] -> 4x9[dp,-]"},
      {"rolled flat", "roll 4x6[dp,tp] shifts=[1]", "[-,-] -> 4x6[-,-]"},
      {"a triangle", "triu 2x4x4[dp,tp,-]", "[dp,-,-] -> 2x4x4[dp,-,-]"},
      {"joined", "concat 2x4[dp,tp] 6x4[dp,-]", "[-,tp] [-,tp] -> 8x4[-,tp]"},
      {"stacked, counting from the output's end", "stack 4x6[-,dp] 4x6 axis=-1",
       "[-,dp] [-,dp] -> 4x6x2[-,dp,-]"},
      {"and apart again", "stack_grad 4x2[dp,tp] axis=1",
       "[dp,-] -> 4[dp] 4[dp]"},
      {"split, with an open section",
       "split 4x9[dp,-]max(tp) sections=[2,-1] axis=1",
       "[dp,-]max(tp) -> 4x2[dp,-]max(tp) 4x7[dp,-]max(tp)"},
      {"a gradient per piece",
       "split_with_num_grad 4x6 4x3[dp,-] 4x3 num=2 axis=1",
       "[dp,-] [dp,-] [dp,-] -> 4x6[dp,-]"},
  });
}

TEST(SliceTest, RefusesMisfits) {
  ExpectRefusals({
      {"no permutation", "transpose 2x4 perm=[0,0]", "got axis 0 twice"},
      {"a step of 0",
       "strided_slice 4 axes=[0] starts=[0] ends=[4] strides=[0]",
       "steps other than 0"},
      {"sections that miss the size", "split 9 sections=[2,3] axis=0",
       "add up to 9"},
      {"too many pieces", "unbind 1000000000000", "but max_operands is 4096"},
      {"a missing piece's gradient", "unbind_grad 3x4 4 4",
       "inputs: got 2 tensors for out_grad, but unbind_grad needs 3"},
      {"other dims that differ", "concat 2x4 2x5",
       "inputs[1].shape: got [2, 5], but concat needs [2, 4]"},
  });
}

TEST(IndexTest, Places) {
  ExpectAnswers({
      {"a cut vocabulary is masked and summed",
       "embedding int64:4x3[dp,-] bfloat16:7x8[tp,-]",
       "[dp,-] [tp,-] -> bfloat16:4x3x8[dp,-,-]sum(tp) owes mask_lookup(tp)"},
      {"its gradient sums over ids", "embedding_grad 4[dp] 7x8[tp,-] 4x8",
       "[dp] [tp,-] [dp,-] -> 7x8[tp,-]sum(dp) owes mask_lookup(tp)"},
      {"the index's cut reaches the result", "gather 4x6[-,tp] 8[dp] axis=1",
       "[-,-] [dp] -> 4x8[-,dp]"},
      {"a scalar index drops the dim", "gather 4x6[dp,tp] []",
       "[-,tp] [] -> 6[tp]"},
      {"an index may be a column", "gather 4x6 8x1[dp,-]",
       "[-,-] [dp,-] -> 8x6[dp,-]"},
      {"out_grad follows here", "index_select_grad 4x6 8 8x6[dp,tp]",
       "[-,-] [-] [-,-] -> 4x6[-,-]"},
      {"addresses stay whole", "gather_nd 4x6x8[dp,-,tp] 10x2[dp,-]",
       "[-,-,tp] [dp,-] -> 10x8[dp,tp]"},
      {"writes need all indices", "index_put 4x6[dp,tp] 8[dp] 8x6",
       "[-,tp] [-] [-,tp] -> 4x6[-,tp]"},
      {"a mask addresses its dims", "index_put 4x6x2[dp,-,tp] bool:4x6 2",
       "[-,-,tp] [-,-] [tp] -> 4x6x2[-,-,tp]"},
      {"scattered rows", "scatter 4x6[dp,tp] 2[dp] 2x6",
       "[-,tp] [-] [-,tp] -> 4x6[-,tp]"},
      {"a shorter index does not line up",
       "take_along_axis 4x6x8[dp,tp,-] 2x6x3 axis=2",
       "[-,tp,-] [-,tp,-] -> 2x6x3[-,tp,-]"},
      {"nor may an unknown one", "take_along_axis ?x8[dp,-] ?x3 axis=1",
       "[-,-] [-,-] -> ?x3[-,-]"},
      {"values broadcast", "put_along_axis 4x6[dp,tp] 4x2 [] axis=1",
       "[dp,-] [dp,-] [] -> 4x6[dp,-]"},
      {"boxes share channels", "roi_align 2x4x8x8[dp,tp,-,-] 6x4[dp,-] 2",
       "[-,tp,-,-] [-,-] [-] -> 6x4x1x1[-,tp,-,-]"},
  });
}

}  // namespace
}  // namespace shardplan
