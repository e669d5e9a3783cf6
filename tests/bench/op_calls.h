// The op calls that the benchmarks' requests are drawn from.
#ifndef SHARDPLAN_TESTS_BENCH_OP_CALLS_H_
#define SHARDPLAN_TESTS_BENCH_OP_CALLS_H_

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardplan::bench {

struct OpCallPattern {
  absl::string_view family;
  // The CLI's one-line form, without placements. A tensor is bfloat16 unless it
  // says otherwise. Each request draws its own sizes:
  //   $B batch   $S sequence   $T tokens, B*S   $V vocabulary   $E experts
  //   $N heads   $D head size  $H hidden, N*D   $F feed-forward
  //   $C channels              $P pixels along a side
  absl::string_view line;
};

// Grouped by family.
absl::Span<const OpCallPattern> OpCallPatterns();

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_OP_CALLS_H_
