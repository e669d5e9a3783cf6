// Contractions, norms, attention, losses, experts and optimizers.
#include "gtest/gtest.h"
#include "tests/core/support/cases.h"

namespace shardplan {
namespace {

TEST(MatmulTest, Places) {
  ExpectAnswers({
      {"a cut contraction leaves a sum", "matmul 8x4[dp,tp] 4x6[tp,-]",
       "[dp,tp] [tp,-] -> 8x6[dp,-]sum(tp)"},
      {"transposed",
       "matmul 4x8[tp,-] 6x4[dp,-] transpose_x=true transpose_y=true",
       "[tp,-] [dp,tp] -> 8x6[-,dp]sum(tp)"},
      {"batches broadcast", "matmul 2x1x8x4[dp,-,-,-] 6x4x3[tp,-,-]",
       "[dp,-,-,-] [tp,-,-] -> 2x6x8x3[dp,tp,-,-]"},
      {"two vectors", "matmul 4[dp] 4", "[dp] [dp] -> []sum(dp)"},
      {"each gradient sums what it lacks",
       "matmul_grad 8x4[dp,-] 4x6[-,tp] 8x6",
       "[dp,-] [-,tp] [dp,tp] -> 8x4[dp,-]sum(tp) 4x6[-,tp]sum(dp)"},
      {"an equation", "einsum 2x4[dp,tp] 4x6 equation=ij,jk->ki",
       "[dp,tp] [tp,-] -> 6x2[-,dp]sum(tp)"},
      {"a diagonal stays whole", "einsum 4x4x6[dp,-,tp] equation=iij",
       "[-,-,tp] -> 6[tp]"},
  });
}

TEST(MatmulTest, AddsTheBiasOnce) {
  ExpectAnswers({
      {"columns cut the bias",
       "linear_v2 8x4[dp,-] 6x4[tp,-] 6 transpose_weight=true",
       "[dp,-] [tp,-] [tp] -> 8x6[dp,tp]"},
      {"a cut contraction cuts nothing", "linear_v2 8x4[dp,tp] 4x6[tp,-] 6",
       "[-,-] [-,-] [-] -> 8x6[-,-]"},
      {"a partial input needs a partial bias",
       "linear_v2 8x4[-,-]sum(dp) 4x6 6", "[-,-] [-,-] [-] -> 8x6[-,-]"},
      {"as here", "linear_v2 8x4[-,-]sum(dp) 4x6 6[-]sum(dp)",
       "[-,-]sum(dp) [-,-] [-]sum(dp) -> 8x6[-,-]sum(dp)"},
      {"its gradient is no sum over the contraction",
       "linear_v2_grad 8x4[dp,tp] 4x6 6 8x6",
       "[dp,tp] [tp,-] [-] [dp,-] -> 8x4[dp,tp] 4x6[tp,-]sum(dp) 6[-]sum(dp)"},
      {"an activation needs the finished sum",
       "fused_gemm_epilogue 8x4[dp,tp] 4x6 6 trans_x=false trans_y=false "
       "activation=relu",
       "[dp,-] [-,-] [-] -> 8x6[dp,-] 8x6[dp,-]"},
      {"accumulators become partial",
       "fused_linear_param_grad_add 8x4[dp,tp] 8x6 4x6 6",
       "[dp,tp] [dp,-] [tp,-]sum(dp) [-]sum(dp) -> 4x6[tp,-]sum(dp) "
       "6[-]sum(dp)"},
  });
}

TEST(MatmulTest, RefusesMisfits) {
  ExpectRefusals({
      {"a contraction does not broadcast", "matmul 8x4 1x6",
       "got [1, 6], but matmul needs [4, 6]"},
      {"a scalar", "matmul [] 4",
       "inputs[0].shape: got [], but matmul needs rank 1 or more"},
      {"a 2-D bias", "linear_v2 8x4 4x6 1x6",
       "inputs[2].shape: got [1, 6], but linear_v2 needs [6]"},
      {"an ellipsis", "einsum 4 equation=...i->i",
       "attrs.equation: got '.' at column 1"},
      {"a new letter", "einsum 4 equation=i->j",
       "attrs.equation: got 'j' at column 4"},
  });
}

TEST(ConvolutionTest, Places) {
  ExpectAnswers({
      {"channels in are summed",
       "conv2d @2x2x2 2x4x8x8[dp,cp,-,-] 6x4x3x3[tp,-,-,-]",
       "[dp,cp,-,-] [tp,cp,-,-] -> 2x6x6x6[dp,tp,-,-]sum(cp)"},
      {"channels last",
       "conv3d 2x5x5x5x4[-,dp,-,-,-] 6x4x1x2x3[tp,-,-,-,-] data_format=NDHWC",
       "[-,-,-,-,-] [tp,-,-,-,-] -> 2x5x4x3x6[-,-,-,-,tp]"},
      {"filters stay with their group",
       "depthwise_conv2d 2x4x8x8[dp,-,-,-] 8x1x3x3[tp,-,-,-] groups=4",
       "[dp,-,-,-] [-,-,-,-] -> 2x8x6x6[dp,-,-,-]"},
      {"strides and padding",
       "conv2d 1x1x9x9 1x1x3x3 strides=[2,3] paddings=[1,0,2,2] "
       "dilations=[1,2]",
       "[-,-,-,-] [-,-,-,-] -> 1x1x4x3[-,-,-,-]"},
      {"transposed",
       "conv2d_transpose 2x4x3x3 4x6x3x3[-,tp,-,-] strides=[2,2] "
       "output_padding=[1,0]",
       "[-,-,-,-] [-,tp,-,-] -> 2x6x8x7[-,tp,-,-]"},
      {"a partial out_grad yields to a cut",
       "conv2d_grad 2x4x3x3[-,tp,-,-] 6x4x3x3 2x6x1x1[-,-,-,-]sum(tp)",
       "[-,tp,-,-] [-,tp,-,-] [-,-,-,-] -> 2x4x3x3[-,tp,-,-] "
       "6x4x3x3[-,tp,-,-]"},
  });
}

TEST(ConvolutionTest, RefusesMisfits) {
  ExpectRefusals({
      {"a window that is too large", "conv2d 1x1x2x2 1x1x3x3",
       "room for one window"},
      {"groups that do not divide", "conv2d 1x4x3x3 6x1x1x1 groups=4",
       "attrs.groups: got 4"},
      {"an output size out of reach",
       "conv2d_transpose 2x4x8x8 4x6x3x3 output_size=[3,3]",
       "attrs.output_size: got [3, 3]"},
      {"an unknown layout", "conv2d 1x1x3x3 1x1x1x1 data_format=nchw",
       "one of 'NCHW', 'NHWC'"},
  });
}

TEST(ResampleTest, KeepsImagesWhole) {
  ExpectAnswers({
      {"batch and channels pass",
       "pool2d 2x4x8x8[dp,tp,-,-] kernel_size=[2,3] strides=[2,2]",
       "[dp,tp,-,-] -> 2x4x4x3[dp,tp,-,-]"},
      {"rounding up counts a window that starts in the padding",
       "max_pool2d_with_index 2x4x5x6[-,-,dp,-] kernel_size=[2,3] "
       "strides=[2,2] paddings=[1,0] ceil_mode=true",
       "[-,-,-,-] -> 2x4x4x3[-,-,-,-] int64:2x4x4x3[-,-,-,-]"},
      {"channels last",
       "pool2d 2x8x8x4[-,dp,-,tp] ksize=[2,3] data_format=NHWC",
       "[-,-,-,tp] -> 2x7x6x4[-,-,-,tp]"},
      {"a global pool has one window",
       "pool2d 2x4x8x? kernel_size=[2,3] global_pooling=true",
       "[-,-,-,-] -> 2x4x1x1[-,-,-,-]"},
      {"SAME ignores the paddings",
       "pool2d 2x4x7x8 kernel_size=[3,3] strides=[2,2] paddings=[9,9] "
       "padding_algorithm=SAME",
       "[-,-,-,-] -> 2x4x4x4[-,-,-,-]"},
      {"adaptive",
       "pool3d 2x4x3x?x5[dp,-,-,-,-] kernel_size=[1,2,7] adaptive=true",
       "[dp,-,-,-,-] -> 2x4x1x2x7[dp,-,-,-,-]"},
      {"interpolation", "interpolate 2x4x6[-,dp,tp] size=[12]",
       "[-,dp,-] -> 2x4x12[-,dp,-]"},
  });
}

TEST(ResampleTest, RefusesMisfits) {
  ExpectRefusals({
      {"a window that is too large", "pool2d 1x1x2x2 kernel_size=[3,1]",
       "room for one window"},
      {"no stride", "pool2d 1x1x2x2 kernel_size=[1,1] strides=[0,1]",
       "attrs.strides: got [0, 1]"},
      {"too few sizes", "interpolate 1x1x2x2 size=[4]", "attrs.size: got [4]"},
  });
}

TEST(NormTest, KeepsNormalisedDimsWhole) {
  ExpectAnswers({
      {"rms", "rms_norm bfloat16:4x8[dp,tp] 8[tp]",
       "[dp,-] [-] -> bfloat16:4x8[dp,-] 4[dp]"},
      {"over several dims", "rms_norm 4x2x8[dp,tp,-] normalized_shape=[2,8]",
       "[dp,-,-] -> 4x2x8[dp,-,-] 4[dp]"},
      {"weights' gradients sum over rows",
       "layer_norm_grad 4x2x3[dp,-,-] 6 _ 4 4 4x2x3",
       "[dp,-,-] [-] _ [dp] [dp] [dp,-,-] -> 4x2x3[dp,-,-] 6[-]sum(dp) _"},
      {"weights need not be flat", "layer_norm 4x2x3[dp,-,-] 2x3[tp,-]",
       "[dp,-,-] [-,-] -> 4x2x3[dp,-,-] 4[dp] 4[dp]"},
      {"batch statistics need the batch", "batch_norm 4x6[dp,tp] 6 6",
       "[-,tp] [tp] [tp] -> 4x6[-,tp] 6[tp] 6[tp] 6[tp] 6[tp] _"},
      {"running ones do not", "batch_norm 4x6[dp,-] 6 6 is_test=true",
       "[dp,-] [-] [-] -> 4x6[dp,-] 6[-] 6[-] 6[-] 6[-] _"},
      {"flat statistics need an even batch", "instance_norm 3x4x5[dp,-,-]",
       "[-,-,-] -> 3x4x5[-,-,-] 12[-] 12[-]"},
      {"flat rows", "fused_rms_norm_ext_grad 4x6x8[dp,-,-] 8 24 4x6x8",
       "[dp,-,-] [-] [dp] [dp,-,-] -> 4x6x8[dp,-,-] 8[-]sum(dp)"},
      {"groups", "group_norm 4x6x5[dp,tp,-] groups=2",
       "[dp,-,-] -> 4x6x5[dp,-,-] 4x2[dp,-] 4x2[dp,-]"},
  });
}

TEST(AttentionTest, RefusesABadWindow) {
  ExpectRefusals({
      {"a negative one",
       "flash_attn 1x8x1x3 1x8x1x3 1x8x1x3 causal=true window=-1",
       "attrs.window: got -1"},
      {"one without a causal mask",
       "flash_attn 1x8x1x3 1x8x1x3 1x8x1x3 window=2", "attrs.window: got 2"},
  });
}

TEST(AttentionTest, KeepsHeadsWithTheirKeys) {
  ExpectAnswers({
      {"grouped heads", "flash_attn 2x4x8x3[dp,-,tp,-] 2x5x2x3 2x5x2x7",
       "[dp,-,tp,-] [dp,-,tp,-] [dp,-,tp,-] -> 2x4x8x7[dp,-,tp,-] _ "
       "2x8x4[dp,tp,-] int64:2[-]"},
      {"too few key heads", "flash_attn @4 2x4x8x3[-,-,dp,-] 2x4x2x3 2x4x2x3",
       "[-,-,-,-] [-,-,-,-] [-,-,-,-] -> 2x4x8x3[-,-,-,-] _ 2x8x4[-,-,-] "
       "int64:2[-]"},
      {"one key head is shared",
       "flash_attn 1x4x8x3[-,dp,tp,-] 1x4x1x3 1x4x1x3 _ 4x4 dropout=0.1",
       "[-,-,tp,-] [-,-,-,-] [-,-,-,-] _ [-,-] -> 1x4x8x3[-,-,tp,-] _ "
       "1x8x4[-,tp,-] int64:2[-] owes distinct_seeds(tp)"},
      {"and its gradient summed",
       "flash_attn_grad 1x4x8x3[-,-,tp,-] 1x4x1x3 1x4x1x3 1x4x8x3 1x8x4 2 _ "
       "1x4x8x3",
       "[-,-,tp,-] [-,-,-,-] [-,-,-,-] [-,-,tp,-] [-,tp,-] [-] _ [-,-,tp,-] -> "
       "1x4x8x3[-,-,tp,-] 1x4x1x3[-,-,-,-]sum(tp) 1x4x1x3[-,-,-,-]sum(tp)"},
      {"a group of unknown size in known heads",
       "flash_attn @2x3 1x4x8x3[-,-,dp+tp,-] 1x4x?x3 1x4x2x3",
       "[-,-,dp,-] [-,-,dp,-] [-,-,dp,-] -> 1x4x8x3[-,-,dp,-] _ 1x8x4[-,dp,-] "
       "int64:2[-]"},
      {"unknown key heads need a cut that divides the query heads",
       "flash_attn @4 1x4x6x3[-,-,dp,-] 1x4x?x3 1x4x?x3",
       "[-,-,-,-] [-,-,-,-] [-,-,-,-] -> 1x4x6x3[-,-,-,-] _ 1x6x4[-,-,-] "
       "int64:2[-]"},
      {"each gradient has its own dtype",
       "fused_rotary_position_embedding_grad _ _ _ 2x4x8x6 float16:2x4x8x6",
       "_ _ _ [-,-,-,-] [-,-,-,-] -> 2x4x8x6[-,-,-,-] float16:2x4x8x6[-,-,-,-] "
       "_"},
      {"rotary keeps positions whole",
       "fused_rotary_position_embedding 2x4x8x6[-,dp,tp,-] 2x4x2x6",
       "[-,-,tp,-] [-,-,tp,-] -> 2x4x8x6[-,-,tp,-] 2x4x2x6[-,-,tp,-] _"},
      {"its k does not depend on q",
       "fused_rotary_position_embedding_grad _ _ _ 2x4x8x6[-,-,tp,-] 2x4x1x6",
       "_ _ _ [-,-,tp,-] [-,-,-,-] -> 2x4x8x6[-,-,tp,-] 2x4x1x6[-,-,-,-] _"},
  });
}

TEST(AttentionTest, TakesByProductsInTiles) {
  ExpectAnswers({
      {"softmax is rounded up",
       "flash_attn 2x5x1x3[dp,-,-,-] 2x130x1x3 2x130x1x3 return_softmax=true",
       "[dp,-,-,-] [dp,-,-,-] [dp,-,-,-] -> 2x5x1x3[dp,-,-,-] "
       "2x1x128x256[dp,-,-,-] 2x1x5[dp,-,-] int64:2[-]"},
      {"a GPU's softmax_lse",
       "flash_attn_grad 2x5x1x3 2x5x1x3 2x5x1x3 2x5x1x3 2x1x128[dp,-,tp] 2 _ "
       "2x5x1x3",
       "[dp,-,-,-] [dp,-,-,-] [dp,-,-,-] [dp,-,-,-] [dp,-,-] [-] _ [dp,-,-,-] "
       "-> 2x5x1x3[dp,-,-,-] 2x5x1x3[dp,-,-,-] 2x5x1x3[dp,-,-,-]"},
  });
  ExpectRefusals({
      {"any other length",
       "flash_attn_grad 2x5x1x3 2x5x1x3 2x5x1x3 2x5x1x3 2x1x64 2 _ 2x5x1x3",
       "inputs[4].shape: got [2, 1, 64]"},
  });
}

TEST(AttentionTest, TakesHeadsBeforePositions) {
  ExpectAnswers({
      {"grouped heads",
       "scaled_dot_product_attention 2x8x4x3[dp,tp,-,-] 2x2x5x3 2x2x5x7",
       "[dp,tp,-,-] [dp,tp,-,-] [dp,tp,-,-] -> 2x8x4x7[dp,tp,-,-] _"},
      {"a shared bias sums its gradient",
       "scaled_dot_product_attention_grad 2x2x4x3[dp,tp,-,-] 2x2x4x3 2x2x4x3 "
       "2x4x4 2x2x4x3 _ 2x2x4x3",
       "[dp,tp,-,-] [dp,tp,-,-] [dp,tp,-,-] [tp,-,-] [dp,tp,-,-] _ [dp,tp,-,-] "
       "-> "
       "2x2x4x3[dp,tp,-,-] 2x2x4x3[dp,tp,-,-] 2x2x4x3[dp,tp,-,-] "
       "2x4x4[tp,-,-]sum(dp)"},
      {"angles follow their positions",
       "rotary_embedding 2x4x6[-,dp,tp] 4x6 4x6",
       "[-,dp,-] [dp,-] [dp,-] -> 2x4x6[-,dp,-]"},
  });
}

TEST(LossTest, Places) {
  ExpectAnswers({
      {"classes are gathered", "cross_entropy_with_softmax 4x8[dp,tp] 4x1",
       "[dp,-] [dp,-] -> 4x8[dp,-] 4x1[dp,-]"},
      {"unless the kernel is built for them",
       "c_softmax_with_cross_entropy 4x8[dp,tp] 4x1",
       "[dp,tp] [dp,-] -> 4x8[dp,tp] 4x1[dp,-] owes kernel_communicates(tp)"},
      {"and they are cut evenly",
       "c_softmax_with_cross_entropy @4 8x10[-,dp] 8x1",
       "[-,-] [-,-] -> 8x10[-,-] 8x1[-,-]"},
      {"a fused head cuts tokens and classes",
       "linear_cross_entropy bfloat16:4x6[dp,-] bfloat16:8x6[tp,-] 4x1",
       "[dp,-] [tp,-] [dp,-] -> 4x1[dp,-] 4x1[dp,-] owes "
       "kernel_communicates(tp)"},
      {"but no features", "linear_cross_entropy 4x6[-,dp] 8x6[-,dp] 4x1",
       "[-,-] [-,-] [-,-] -> 4x1[-,-] 4x1[-,-]"},
      {"each of its gradients sums over the other's cut",
       "linear_cross_entropy_grad 4x6[dp,-] 8x6[tp,-] 4x1 4x1 4x1",
       "[dp,-] [tp,-] [dp,-] [dp,-] [dp,-] -> 4x6[dp,-]sum(tp) "
       "8x6[tp,-]sum(dp) owes kernel_communicates(tp)"},
      {"it needs a chunk", "linear_cross_entropy 4x6 8x6 4x1 chunks=0",
       "INVALID_ARGUMENT: attrs.chunks: got 0, but linear_cross_entropy needs "
       "1 or more"},
      {"smoothing counts all classes", "label_smooth 4x8[dp,tp] epsilon=0.1",
       "[dp,tp] -> 4x8[dp,tp] owes global_count(tp)"},
      {"but not in its gradient", "label_smooth_grad 4x8[dp,tp] epsilon=0.1",
       "[dp,tp] -> 4x8[dp,tp]"},
      {"labels that are not summed pass",
       "c_softmax_with_multi_label_cross_entropy 4x8 4x2[dp,tp] 4x2 "
       "sum_multi_label_loss=false",
       "[dp,-] [dp,tp] [dp,tp] -> 4x8[dp,-] 4x2[dp,tp]"},
      {"or takes a prior", "label_smooth 4x8[dp,tp] 1x8",
       "[dp,tp] [-,tp] -> 4x8[dp,tp]"},
  });
}

TEST(ExpertTest, Places) {
  ExpectAnswers({
      {"slots as one dim",
       "moe_gate_dispatch 8x6[dp,tp] 8x4 k=2 capacity=3 use_pad=true",
       "[-,tp] [-,-] -> 12x6[-,tp] 8x2[-,-] int32:2x8[-,-] int64:4[-] "
       "int32:8x2[-,-]"},
      {"whose capacity tells the number of experts",
       "moe_gate_dispatch_grad 8x2 2x8 8x2 12x6[-,tp] 8x2 k=2 capacity=3 "
       "use_pad=true",
       "[-,-] [-,-] [-,-] [-,tp] [-,-] -> 8x6[-,tp] 8x4[-,-]"},
      {"indices have no gradient", "moe_combine_grad 12x6[-,tp] 8x2 8x2 8x6",
       "[-,tp] [-,-] [-,-] [-,tp] -> 12x6[-,tp] 8x2[-,-]sum(tp)"},
      {"a token's routes add up", "moe_combine 12x6 8x2[-,tp] 8x2",
       "[-,-] [-,tp] [-,tp] -> 8x6[-,-]sum(tp)"},
      {"routing needs every token",
       "moe_gate_dispatch_auto 8x6[dp,tp] 8x4 k=2 capacity=3 use_pad=true",
       "[-,tp] [-,-] -> 4x3x6[-,-,tp] 8x2[-,-] int32:2x8[-,-] int64:4[-] "
       "int32:8x2[-,-]"},
      {"the gates' gradient has their dtype",
       "moe_gate_dispatch_auto_grad 8x2 2x8 8x2 bfloat16:4x3x6[-,-,tp] 8x2 k=2 "
       "capacity=3 use_pad=true",
       "[-,-] [-,-] [-,-] [-,-,tp] [-,-] -> bfloat16:8x6[-,tp] 8x4[-,-]"},
      {"combining needs every row",
       "moe_combine_auto 12x6[dp,tp] 8x2[dp,-] 8x2",
       "[-,tp] [dp,-] [dp,-] -> 8x6[dp,tp]"},
      {"without a capacity, tokens and experts are both cut",
       "moe_experts 8x6[dp,-] 4x6x10[tp,-,-] 4x5x6 8x2 8x2",
       "[dp,-] [tp,-,-] [tp,-,-] [dp,-] [dp,-] -> 8x6[dp,-]sum(tp) "
       "4x8x5[tp,dp,-] owes mask_lookup(tp)"},
  });
}

TEST(OptimizerTest, Places) {
  ExpectAnswers({
      {"state follows the parameter",
       "adam_ 4x6[dp,-] 4x6[-,-]sum(tp) 1 4x6 4x6 _ 1 1",
       "[dp,-] [dp,-] [-] [dp,-] [dp,-] _ [-] [-] -> 4x6[dp,-] 4x6[dp,-] "
       "4x6[dp,-] _ 1[-] 1[-] _"},
      {"a master copy too", "sgd_ bfloat16:4[dp] [] 4 4",
       "[dp] [] [dp] [dp] -> bfloat16:4[dp] 4[dp]"},
      {"unrelated tensors stay cut",
       "check_finite_and_unscale_ 4x6[dp,-] 7[dp] 1",
       "[dp,-] [dp] [-] -> 4x6[dp,-] 7[dp] bool:1[-]any(dp)"},
      {"packing needs all",
       "coalesce_tensor_ 4[dp] 2x3 dtype=float32 use_align=false",
       "[-] [-,-] -> 4[-] 2x3[-,-] 10[-]"},
  });
}

}  // namespace
}  // namespace shardplan
