#include "core/solver/matrix.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/solver/problem.h"

namespace shardplan::solver {
namespace {

// Taking several lines at once saves most loads and stores of the result.
constexpr int kLinesAtOnce = 4;
// How many times quicker per entry that is than finding one result alone.
constexpr size_t kVectorGain = 4;

struct Line {
  double offset;
  const double* entries;
};

template <bool kScaled>
void Lower(const std::array<Line, kLinesAtOnce>& lines, double scale,
           size_t size, double* __restrict out) {
  for (size_t j = 0; j < size; ++j) {
    double least = out[j];
    for (const auto& [offset, entries] : lines) {
      const double sum = offset + (kScaled ? scale * entries[j] : entries[j]);
      least = least < sum ? least : sum;
    }
    out[j] = least;
  }
}

size_t CountAllowed(const double* costs, size_t size) {
  return size - std::count(costs, costs + size, kForbidden);
}

}  // namespace

Matrix::Matrix(int rows, int columns, std::vector<double> entries)
    : rows_(rows),
      columns_(columns),
      max_allowed_(MaxAllowed(entries)),
      by_row_(std::move(entries)) {
  by_column_.reserve(by_row_.size());
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < rows; ++row) by_column_.push_back(at(row, column));
  }
}

int64_t Matrix::View::MinPlus(const double* in, double scale,
                              const double* wanted, double* out) const {
  std::fill_n(out, outs_, kForbidden);
  const size_t by_lines = CountAllowed(in, ins_) * outs_ / kVectorGain;
  const size_t by_results = CountAllowed(wanted, outs_) * ins_;
  const auto work =
      static_cast<int64_t>(std::min(by_lines, by_results) + ins_ + outs_);
  if (by_results < by_lines) {
    for (size_t j = 0; j < outs_; ++j) {
      if (wanted[j] == kForbidden) continue;
      double least = kForbidden;
      for (size_t i = 0; i < ins_; ++i) {
        least = std::min(least, in[i] + scale * by_out_[j * ins_ + i]);
      }
      out[j] = least;
    }
    return work;
  }

  const auto lower = scale == 1 ? Lower<false> : Lower<true>;
  std::array<Line, kLinesAtOnce> lines;
  int waiting = 0;
  for (size_t i = 0; i < ins_; ++i) {
    if (in[i] == kForbidden) continue;
    lines[waiting++] = {in[i], &by_in_[i * outs_]};
    if (waiting < kLinesAtOnce) continue;
    lower(lines, scale, outs_, out);
    waiting = 0;
  }
  if (waiting > 0) {
    std::fill(lines.begin() + waiting, lines.end(), lines[0]);
    lower(lines, scale, outs_, out);
  }
  return work;
}

}  // namespace shardplan::solver
