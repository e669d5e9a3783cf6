#include "client/demo/llama.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace shardplan::demo {
namespace {

// Collects operations. Methods return the name of the tensor that they add.
class Model {
 public:
  std::string Embed() {
    const std::string tokens = Data("tokens", "int64:16x2048[dp,-]");
    return Op("x", "embedding",
              {tokens, Weight("w_embed", "128256x4096[tp,-]")});
  }

  // 32 query heads share 8 key heads of width 128.
  std::string Layer(std::string prefix, const std::string& x) {
    prefix_ = std::move(prefix);
    const std::string norm1 = Norm("norm1", x);
    const std::string q = Heads("q", norm1, 32);
    const std::string k = Heads("k", norm1, 8);
    const std::string v = Heads("v", norm1, 8);
    const std::string heads =
        Op("heads", "flash_attn", {q, k, v}, R"({"causal": true})", 4);
    const std::string merged =
        Op("merged", "reshape", {heads}, R"({"shape": [0, 0, 4096]})");
    const std::string attention =
        Op("attention", "matmul", {merged, Weight("w_o", "4096x4096[tp,-]")});
    const std::string residual = Op("residual", "add", {x, attention});

    const std::string norm2 = Norm("norm2", residual);
    const std::string gate =
        Op("gate", "matmul", {norm2, Weight("w_gate", "4096x14336[-,tp]")});
    const std::string up =
        Op("up", "matmul", {norm2, Weight("w_up", "4096x14336[-,tp]")});
    const std::string gated = Op("gated", "swiglu", {gate, up});
    const std::string mlp =
        Op("mlp", "matmul", {gated, Weight("w_down", "14336x4096[tp,-]")});
    return Op("output", "add", {residual, mlp});
  }

  void Loss(const std::string& x) {
    prefix_.clear();
    const std::string norm = Norm("norm", x);
    const std::string logits =
        Op("logits", "matmul", {norm, Weight("w_head", "4096x128256[-,tp]")});
    const std::string losses =
        Op("losses", "cross_entropy_with_softmax",
           {logits, Data("labels", "int64:16x2048x1[dp,-,-]")}, "{}", 2);
    operations_.back().named_result = 1;  // The softmax comes first.
    Op("loss", "mean", {losses});
  }

  std::vector<Operation> TakeOperations() { return std::move(operations_); }

 private:
  std::string Add(Operation operation) {
    operation.name.insert(0, prefix_);
    return operations_.emplace_back(std::move(operation)).name;
  }

  std::string Data(const std::string& name, const std::string& tensor) {
    return Add({.name = name, .given = tensor});
  }

  std::string Weight(const std::string& name, const std::string& tensor) {
    return Add(
        {.name = name, .given = "bfloat16:" + tensor, .is_weight = true});
  }

  std::string Op(const std::string& name, const char* op,
                 std::vector<std::string> inputs, std::string attrs_json = "{}",
                 int results = 1) {
    return Add({.name = name,
                .op = op,
                .inputs = std::move(inputs),
                .attrs_json = std::move(attrs_json),
                .results = results});
  }

  std::string Norm(const std::string& name, const std::string& x) {
    return Op(name, "rms_norm", {x, Weight("w_" + name, "4096")}, "{}", 2);
  }

  std::string Heads(const std::string& name, const std::string& x, int heads) {
    const std::string weight =
        Weight("w_" + name, absl::StrCat("4096x", heads * 128, "[-,tp]"));
    return Op(name, "reshape", {Op(name + "_flat", "matmul", {x, weight})},
              absl::StrCat(R"({"shape": [0, 0, )", heads, ", 128]}"));
  }

  std::string prefix_;
  std::vector<Operation> operations_;
};

}  // namespace

std::vector<Operation> LlamaLayer() {
  Model model;
  model.Layer("", model.Embed());
  return model.TakeOperations();
}

std::vector<Operation> Llama() {
  Model model;
  std::string x = model.Embed();
  for (int layer = 0; layer < kLlamaLayers; ++layer) {
    x = model.Layer(absl::StrCat("layer", layer, "."), x);
  }
  model.Loss(x);
  return model.TakeOperations();
}

}  // namespace shardplan::demo
