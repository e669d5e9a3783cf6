// Llama-3-8B in bfloat16, less the rotary embedding, which keeps its operands'
// placements.
#ifndef SHARDPLAN_CLIENT_DEMO_LLAMA_H_
#define SHARDPLAN_CLIENT_DEMO_LLAMA_H_

#include <string>
#include <vector>

namespace shardplan::demo {

// One line of a model. It defines the tensor `name`.
struct Operation {
  std::string name;
  // A weight or input, in the CLI's notation, as Megatron places it on dp,tp...
  std::string given;
  bool is_weight = false;
  // ...or one result of an op on earlier tensors.
  std::string op;
  std::vector<std::string> inputs;
  std::string attrs_json = "{}";
  int results = 1;
  int named_result = 0;
};

inline constexpr int kLlamaLayers = 32;

// The embedding and one decoder layer.
std::vector<Operation> LlamaLayer();

// The whole model, ending in its loss.
std::vector<Operation> Llama();

}  // namespace shardplan::demo

#endif  // SHARDPLAN_CLIENT_DEMO_LLAMA_H_
