#include "tests/core/support/transformer.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace shardplan {

Model Transformer(int layers) {
  constexpr int64_t kBatch = 16, kTokens = 2048, kHidden = 4096, kWidth = 128;
  constexpr int64_t kInner = 14336, kVocabulary = 128256;
  Model model = {.mesh = {4, 8},
                 .cluster = {{{50e9, 20e-6}, {450e9, 5e-6}}, 700e12, 3e12},
                 .query = {}};
  std::string layer;  // What "$" stands for.
  const auto named = [&](absl::string_view text) {
    return absl::StrReplaceAll(text, {{"$", layer}});
  };
  const auto weight = [&](absl::string_view name, const Shape& shape) {
    model.Input(named(name), shape, DType::kBFloat16);
    model.query.graph.inputs.back().parameter = true;
  };
  const auto node = [&](absl::string_view line, std::vector<Attr> attrs = {}) {
    model.Node(named(line), std::move(attrs)).query.graph.nodes.back().scope =
        layer;
  };

  model.Input("tokens", {kBatch, kTokens}, DType::kInt64)
      .Input("labels", {kBatch, kTokens, 1}, DType::kInt64)
      .Input("rotary", {kTokens, 1, kWidth}, DType::kBFloat16);
  weight("table", {kVocabulary, kHidden});
  node("x = embedding(tokens, table)");
  std::string x = "x";
  for (int i = 0; i < layers; ++i) {
    layer = absl::StrCat("l", i);
    weight("$.norm1", {kHidden});
    node(absl::StrCat("$.a = rms_norm(", x, ", $.norm1)"));
    for (const auto& [part, heads] : {std::pair("q", 32), {"k", 8}, {"v", 8}}) {
      weight(absl::StrCat("$.w", part), {kHidden, heads * kWidth});
      node(absl::StrCat("$.", part, "0 = matmul($.a, $.w", part, ")"));
      node(absl::StrCat("$.", part, "1 = reshape($.", part, "0)"),
           {{"shape", IntList{0, 0, heads, kWidth}}});
    }
    node("$.q2 = multiply($.q1, rotary)");
    node("$.k2 = multiply($.k1, rotary)");
    node("$.b = flash_attn($.q2, $.k2, $.v1, _, _)", {{"causal", true}});
    node("$.c = reshape($.b)", {{"shape", IntList{0, 0, kHidden}}});
    weight("$.wo", {kHidden, kHidden});
    node("$.d = matmul($.c, $.wo)");
    node(absl::StrCat("$.e = add(", x, ", $.d)"));
    weight("$.norm2", {kHidden});
    node("$.f = rms_norm($.e, $.norm2)");
    weight("$.gate", {kHidden, kInner});
    weight("$.up", {kHidden, kInner});
    weight("$.down", {kHidden, kInner});
    node("$.g = matmul($.f, $.gate)");
    node("$.h = matmul($.f, $.up)");
    node("$.i = swiglu($.g, $.h)");
    node("$.downT = transpose($.down)", {{"perm", IntList{1, 0}}});
    node("$.j = matmul($.i, $.downT)");
    node("$.x = add($.e, $.j)");
    x = named("$.x");
  }
  layer = "head";
  node(absl::StrCat("logits = matmul(", x, ", table)"),
       {{"transpose_y", true}});
  node("_, losses = cross_entropy_with_softmax(logits, labels)");
  return model.TrainOn("losses");
}

}  // namespace shardplan
