// The notation of a caller's own rule, such as "... k, k (h d) -> ... h d".
#ifndef SHARDPLAN_CORE_RULES_CUSTOM_NOTATION_H_
#define SHARDPLAN_CORE_RULES_CUSTOM_NOTATION_H_

#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace shardplan {

inline constexpr absl::string_view kEllipsis = "...";

struct Notation {
  using FactorList = absl::InlinedVector<int, 2>;  // Indices into `names`.

  struct Tensor {
    bool has_ellipsis = false;
    std::vector<FactorList> dims;  // After the ellipsis. "1" has no factors.
  };

  std::vector<std::string> names;
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
};

// Errors are about the field "signature", and give the column.
absl::StatusOr<Notation> ParseNotation(absl::string_view text);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_CUSTOM_NOTATION_H_
