// What the trainers' configs and refusals share.
#ifndef SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_
#define SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "core/job/job.h"

namespace shardplan {

// Breaks `words` into lines that start with `indent` and end in a newline.
std::string Wrap(absl::string_view indent,
                 const std::vector<std::string>& words);

// For a shell, Python or YAML.
std::string Comment(absl::string_view text);

// As both a shell's programs and Python read it.
std::string Number(double value);

// A comment on what a config's model lacks: `lacking`, and the keys that no
// trainer is told of. Empty if there is nothing.
std::string DifferenceComment(const Transformer& model,
                              std::vector<std::string> lacking);

// As in `its rope scaling of type 'yarn'`.
std::string RopeScalingText(const Transformer& model);

// A sentence on why `trainer` cannot cut `count` of `what` in `tensor` parts.
std::optional<std::string> WhyUneven(absl::string_view trainer, int tensor,
                                     int64_t count, absl::string_view what);

// The same for the hidden units of the MLPs that every token passes.
std::optional<std::string> WhyUnevenMlp(absl::string_view trainer, int tensor,
                                        const Transformer& model);

// The same for those, the key and value heads, and the vocabulary.
std::optional<std::string> WhyUnevenWeights(absl::string_view trainer,
                                            int tensor,
                                            const Transformer& model);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_CONFIG_TEXT_H_
