// Prices chains of pointwise nodes as single kernels.
#ifndef SHARDPLAN_CORE_PROGRAM_FUSION_H_
#define SHARDPLAN_CORE_PROGRAM_FUSION_H_

#include "core/program/program.h"

namespace shardplan {

// Gives nodes copies of their ops in which the operands that stay in registers
// have no passes. The nodes, their order and their strategies stay as they are.
// `program` has its backward pass and accumulators, but no replays yet.
//
// 1. A pointwise node joins the first kernel that reads any of its results, if
//    that one is pointwise over as many elements, in the same pass and segment.
//    So no path leaves a kernel and comes back to it.
// 2. An ACCUMULATE node joins the kernel that makes its gradient.
// 3. A result is written if it is an output, or if another kernel reads it.
//
// In g = matmul(x, w), s = silu(g), u = matmul(x, v), y = multiply(s, u), the
// silu joins the multiply, and s is neither written nor read.
void FusePointwise(Program& program);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_FUSION_H_
