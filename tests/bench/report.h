// The closing table: each figure beside its target.
#ifndef SHARDPLAN_TESTS_BENCH_REPORT_H_
#define SHARDPLAN_TESTS_BENCH_REPORT_H_

#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace shardplan::bench {

enum class Bound { kAtMost, kAtLeast, kUnder };

struct Figure {
  std::string name;
  double value;
  absl::string_view unit;
  Bound bound;
  double target;
  std::string basis;  // What the value was worked out from.
};

void PrintReport(absl::Span<const Figure> figures);

}  // namespace shardplan::bench

#endif  // SHARDPLAN_TESTS_BENCH_REPORT_H_
