#ifndef SHARDPLAN_CORE_SOLVER_TABLE_TERM_H_
#define SHARDPLAN_CORE_SOLVER_TABLE_TERM_H_

#include <cstdint>
#include <vector>

#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

// A cost for each pair of labels, times a positive scale. It borrows the
// matrix.
class TableTerm : public Term {
 public:
  TableTerm(Port rows, Port columns, const Matrix& costs, double scale = 1)
      : Term({rows, columns}), costs_(costs), scale_(scale) {}

  int64_t Minimize(int target, Messages messages, double* least,
                   std::vector<double>& /*scratch*/) const override {
    const Matrix::View view =
        target == 0 ? costs_.ColumnsToRows() : costs_.RowsToColumns();
    return view.MinPlus(messages[1 - target], scale_, messages[target], least);
  }

 private:
  const Matrix& costs_;
  double scale_;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_TABLE_TERM_H_
