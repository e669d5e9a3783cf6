#include "core/solver/simplex.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardplan::solver {
namespace {

constexpr double kTolerance = 1e-10;
// Rounding can make the method cycle. Any vertex is still of use to the caller.
constexpr int kMostPivotsPerRow = 20;

// Exchanges the variable of `column` for that of `row`.
void Pivot(int row, int column, std::vector<Constraint>& tableau) {
  Constraint& pivot = tableau[row];
  const double divisor = std::exchange(pivot.coefficients[column], 1.0);
  for (double& coefficient : pivot.coefficients) coefficient /= divisor;
  pivot.limit /= divisor;
  for (Constraint& other : tableau) {
    if (&other == &pivot) continue;
    const double factor = std::exchange(other.coefficients[column], 0.0);
    for (size_t i = 0; i < other.coefficients.size(); ++i) {
      other.coefficients[i] -= factor * pivot.coefficients[i];
    }
    other.limit = std::max(0.0, other.limit - factor * pivot.limit);
  }
}

}  // namespace

LinearOptimum MaximizeFirst(std::vector<Constraint> constraints,
                            Effort& effort) {
  const auto rows = static_cast<int>(constraints.size());
  const auto columns = static_cast<int>(constraints[0].coefficients.size());
  std::vector<Constraint>& tableau = constraints;
  tableau.push_back({std::vector<double>(columns), 0});
  std::vector<double>& objective = tableau.back().coefficients;
  objective[0] = -1;
  // The variable in each column, then in each row. Slacks come after x.
  std::vector<int> variables(columns + rows);
  std::iota(variables.begin(), variables.end(), 0);

  for (int pivots = 0; pivots < kMostPivotsPerRow * rows; ++pivots) {
    const auto column =
        static_cast<int>(std::min_element(objective.begin(), objective.end()) -
                         objective.begin());
    if (objective[column] > -kTolerance) break;
    const auto ratio = [&](int row) {
      return tableau[row].limit / tableau[row].coefficients[column];
    };
    int tightest = -1;
    for (int row = 0; row < rows; ++row) {
      if (tableau[row].coefficients[column] <= kTolerance) continue;
      if (tightest < 0 || ratio(row) < ratio(tightest)) tightest = row;
    }
    if (tightest < 0) break;
    Pivot(tightest, column, tableau);
    std::swap(variables[column], variables[columns + tightest]);
    effort.Add(int64_t{rows} * (columns + 8));
  }

  LinearOptimum optimum = {std::vector<double>(columns),
                           std::vector<double>(rows)};
  for (int row = 0; row < rows; ++row) {
    const int variable = variables[columns + row];
    if (variable < columns) optimum.x[variable] = tableau[row].limit;
  }
  for (int column = 0; column < columns; ++column) {
    if (variables[column] < columns) continue;
    optimum.duals[variables[column] - columns] =
        std::max(0.0, objective[column]);
  }
  return optimum;
}

}  // namespace shardplan::solver
