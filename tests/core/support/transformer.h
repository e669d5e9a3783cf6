#ifndef SHARDPLAN_TESTS_CORE_SUPPORT_TRANSFORMER_H_
#define SHARDPLAN_TESTS_CORE_SUPPORT_TRANSFORMER_H_

#include "tests/core/support/model.h"

namespace shardplan {

// The training step of Llama-3-8B on 4x8 H100s, with this many layers. Its head
// is tied to its table, and every layer reads one rotary table, so some tensors
// have many readers.
Model Transformer(int layers);

}  // namespace shardplan

#endif  // SHARDPLAN_TESTS_CORE_SUPPORT_TRANSFORMER_H_
