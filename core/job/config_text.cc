#include "core/job/config_text.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "core/base/errors.h"

namespace shardplan {

std::string Wrap(absl::string_view indent,
                 const std::vector<std::string>& words) {
  constexpr size_t kColumns = 96;
  std::string lines;
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty() && line.size() + 1 + word.size() > kColumns) {
      absl::StrAppend(&lines, line, "\n");
      line.clear();
    }
    absl::StrAppend(&line, line.empty() ? indent : " ", word);
  }
  return line.empty() ? lines : absl::StrCat(lines, line, "\n");
}

std::string Comment(absl::string_view text) {
  return Wrap(
      "# ", absl::StrSplit(text, absl::ByAnyChar(" \r\n"), absl::SkipEmpty()));
}

std::string Number(double value) { return absl::StrFormat("%.15g", value); }

std::string DifferenceComment(const Transformer& model,
                              std::vector<std::string> lacking) {
  for (const std::string& key : model.numerics.other_keys) {
    lacking.push_back("its " + key);
  }
  if (lacking.empty()) return "";
  return Comment(absl::StrCat(
      "WARNING: This trains another model than your config.json describes, "
      "unless you add these: ",
      absl::StrJoin(lacking, "; "), "."));
}

std::string RopeScalingText(const Transformer& model) {
  return "its rope scaling of type " + Quote(model.numerics.rope.type);
}

std::optional<std::string> WhyUneven(absl::string_view trainer, int tensor,
                                     int64_t count, absl::string_view what) {
  if (count % tensor == 0) return std::nullopt;
  return absl::StrCat(trainer, " needs the tensor degree of ", tensor,
                      " to divide the ", count, " ", what, ".");
}

std::optional<std::string> WhyUnevenMlp(absl::string_view trainer, int tensor,
                                        const Transformer& model) {
  if (model.mlp_width % tensor != 0 &&
      !std::ranges::all_of(model.layers, &Transformer::Layer::has_experts)) {
    return WhyUneven(trainer, tensor, model.mlp_width,
                     "hidden units of an MLP");
  }
  return WhyUneven(trainer, tensor, model.experts.shared_width,
                   "hidden units of the shared experts");
}

std::optional<std::string> WhyUnevenWeights(absl::string_view trainer,
                                            int tensor,
                                            const Transformer& model) {
  for (const auto& [count, what] :
       {std::pair(model.key_value_heads, "key and value heads"),
        std::pair(model.vocabulary, "tokens of the vocabulary")}) {
    if (auto why = WhyUneven(trainer, tensor, count, what)) return why;
  }
  return WhyUnevenMlp(trainer, tensor, model);
}

}  // namespace shardplan
