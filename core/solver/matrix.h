// Cost tables, and the product over (min, +) where the solver spends its time.
#ifndef SHARDPLAN_CORE_SOLVER_MATRIX_H_
#define SHARDPLAN_CORE_SOLVER_MATRIX_H_

#include <cstddef>
#include <cstdint>
#include <vector>

namespace shardplan::solver {

class Matrix {
 public:
  // One way to multiply by it.
  class View {
   public:
    // Sets out[j] to the least in[i] + scale * entry(i, j), where `scale` is
    // positive. Where `wanted` is forbidden, `out` may be too. Returns the
    // work done.
    int64_t MinPlus(const double* in, double scale, const double* wanted,
                    double* out) const;

    // entry(i, j), by j.
    const double* From(size_t i) const { return &by_in_[i * outs_]; }

   private:
    friend class Matrix;
    View(int ins, int outs, const double* by_in, const double* by_out,
         bool shortest)
        : ins_(ins),
          outs_(outs),
          by_in_(by_in),
          by_out_(by_out),
          shortest_(shortest) {}

    size_t ins_;
    size_t outs_;
    const double* by_in_;
    const double* by_out_;
    bool shortest_;
  };

  // `entries` is row-major.
  Matrix(int rows, int columns, std::vector<double> entries);

  // A square one with a diagonal of 0, in which no detour is cheaper:
  // entry(i, k) is at most entry(i, j) + entry(j, k). That makes its products
  // quicker.
  static Matrix OfShortestPaths(int size, std::vector<double> entries);

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  double at(int row, int column) const {
    return by_row_[static_cast<size_t>(row) * columns_ + column];
  }

  // The highest entry that is not forbidden, or 0.
  double max_allowed() const { return max_allowed_; }

  View RowsToColumns() const {
    return {rows_, columns_, by_row_.data(), by_column_.data(), shortest_};
  }
  View ColumnsToRows() const {
    return {columns_, rows_, by_column_.data(), by_row_.data(), shortest_};
  }

 private:
  int rows_;
  int columns_;
  double max_allowed_;
  bool shortest_ = false;
  // Both layouts, so that either product reads memory in order.
  std::vector<double> by_row_;
  std::vector<double> by_column_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_MATRIX_H_
