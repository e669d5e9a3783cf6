#include "core/solver/matrix.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/base/attributes.h"
#include "absl/container/inlined_vector.h"
#include "core/solver/problem.h"

namespace shardplan::solver {
namespace {

// Taking several lines at once saves most loads and stores of the result.
constexpr int kLinesAtOnce = 4;
// How many times quicker per entry that is than finding one result alone.
constexpr size_t kVectorGain = 4;

// Among shortest paths, looking for lines to skip pays with more than these,
// and then saves about this factor.
constexpr size_t kFewLines = 16;
constexpr size_t kSkipGain = 3;

struct Line {
  double offset;
  const double* entries;
};

template <bool kScaled>
ABSL_ATTRIBUTE_ALWAYS_INLINE inline void Lower(
    const std::array<Line, kLinesAtOnce>& lines, double scale, size_t size,
    double* __restrict out) {
  for (size_t j = 0; j < size; ++j) {
    double least = out[j];
    for (const auto& [offset, entries] : lines) {
      const double sum = offset + (kScaled ? scale * entries[j] : entries[j]);
      least = least < sum ? least : sum;
    }
    out[j] = least;
  }
}

using LowerFunction = decltype(&Lower<true>);

#ifdef __x86_64__
// Wider vectors give the same results, since nothing is fused or reordered.
template <bool kScaled>
__attribute__((target("avx2"))) void LowerWide(
    const std::array<Line, kLinesAtOnce>& lines, double scale, size_t size,
    double* __restrict out) {
  Lower<kScaled>(lines, scale, size, out);
}
#endif

LowerFunction ChooseLower(double scale) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return scale == 1 ? LowerWide<false> : LowerWide<true>;
  }
#endif
  return scale == 1 ? Lower<false> : Lower<true>;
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

Matrix Matrix::OfShortestPaths(int size, std::vector<double> entries) {
  Matrix matrix(size, size, std::move(entries));
  matrix.shortest_ = true;
  return matrix;
}

int64_t Matrix::View::MinPlus(const double* in, double scale,
                              const double* wanted, double* out) const {
  std::fill_n(out, outs_, kForbidden);
  const size_t allowed = CountAllowed(in, ins_);
  const size_t by_results = CountAllowed(wanted, outs_) * ins_;
  const bool skips = shortest_ && allowed > kFewLines;
  if (by_results * (skips ? kSkipGain : 1) < allowed * outs_ / kVectorGain) {
    for (size_t j = 0; j < outs_; ++j) {
      if (wanted[j] == kForbidden) continue;
      double least = kForbidden;
      for (size_t i = 0; i < ins_; ++i) {
        least = std::min(least, in[i] + scale * by_out_[j * ins_ + i]);
      }
      out[j] = least;
    }
    return static_cast<int64_t>(by_results + ins_ + outs_);
  }

  const LowerFunction lower = ChooseLower(scale);
  std::array<Line, kLinesAtOnce> lines;
  int waiting = 0;
  size_t work = ins_ + outs_;
  const auto flush = [&] {
    if (waiting == 0) return;
    std::fill(lines.begin() + waiting, lines.end(), lines[0]);
    lower(lines, scale, outs_, out);
    work += kLinesAtOnce * outs_ / kVectorGain;
    waiting = 0;
  };
  const auto take = [&](size_t i) {
    lines[waiting++] = {in[i], &by_in_[i * outs_]};
    if (waiting == kLinesAtOnce) flush();
  };
  if (!skips) {
    for (size_t i = 0; i < ins_; ++i) {
      if (in[i] != kForbidden) take(i);
    }
    flush();
    return static_cast<int64_t>(work);
  }

  // If another line reaches i for at most in[i], it also reaches everything
  // else for no more than line i does. The cheapest lines rule out the most, so
  // the lines go in batches, each with the cheapest of every stride.
  absl::InlinedVector<int, 512> open(ins_);
  size_t count = 0;
  for (size_t i = 0; i < ins_; ++i) {
    open[count] = static_cast<int>(i);
    count += static_cast<size_t>(in[i] != kForbidden);
  }
  int* const left = open.data();
  for (size_t batch = kLinesAtOnce; count > 0; batch *= 2) {
    work += 2 * count;
    for (size_t first = 0; first < std::min(batch, count); ++first) {
      int cheapest = left[first];
      for (size_t at = first + batch; at < count; at += batch) {
        cheapest = in[left[at]] < in[cheapest] ? left[at] : cheapest;
      }
      if (in[cheapest] < out[cheapest]) take(cheapest);
    }
    flush();
    size_t kept = 0;
    for (size_t at = 0; at < count; ++at) {
      const int i = left[kept] = left[at];
      kept += static_cast<size_t>(in[i] < out[i]);
    }
    count = kept;
  }
  return static_cast<int64_t>(work);
}

}  // namespace shardplan::solver
