#include "tests/bench/report.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shardplan::bench {
namespace {

struct Verdict {
  absl::string_view bound;
  bool met;
};

Verdict Judge(const Figure& figure) {
  switch (figure.bound) {
    case Bound::kAtMost:
      return {"at most", figure.value <= figure.target};
    case Bound::kAtLeast:
      return {"at least", figure.value >= figure.target};
    case Bound::kUnder:
      return {"under", figure.value < figure.target};
  }
  return {};
}

void PrintRow(absl::string_view name, absl::string_view value,
              absl::string_view target, absl::string_view result,
              absl::string_view basis) {
  absl::PrintF("%-22s %9s  %-14s %-7s %s\n", name, value, target, result,
               basis);
}

}  // namespace

void PrintReport(absl::Span<const Figure> figures) {
  absl::PrintF("\n");
  PrintRow("Figure", "Measured", "Target", "Result", "From");
  for (const Figure& figure : figures) {
    const Verdict verdict = Judge(figure);
    const int decimals = figure.value < 10 ? 2 : 1;
    PrintRow(figure.name,
             absl::StrFormat("%.*f%s", decimals, figure.value, figure.unit),
             absl::StrCat(verdict.bound, " ", figure.target, figure.unit),
             verdict.met ? "met" : "MISSED", figure.basis);
  }
}

}  // namespace shardplan::bench
