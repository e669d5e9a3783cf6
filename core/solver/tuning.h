// Finds good choices where hinges make the relaxation's own ones poor.
//
// At any multipliers, the relaxation fills a hinge far past its bend or leaves
// it empty. Only a mixture is right, and it must be one within each repeated
// part of the problem, since each part has a bend of its own. So this changes
// one variable of every such part at once, to a value that some sample has, for
// as long as that lowers the true cost with the peak at a price.
#ifndef SHARDPLAN_CORE_SOLVER_TUNING_H_
#define SHARDPLAN_CORE_SOLVER_TUNING_H_

#include <vector>

#include "core/solver/effort.h"
#include "core/solver/incumbent.h"
#include "core/solver/multiplier_search.h"
#include "core/solver/problem.h"

namespace shardplan::solver {

class Tuning {
 public:
  // Borrows all three.
  Tuning(const Problem& problem, double limit, Incumbent& incumbent,
         Effort& effort);

  // Starts from the best of the `samples`, of which there is one. `price` is
  // about what a unit of usage is worth. Returns where its descents ended.
  std::vector<SamplePtr> Run(const std::vector<SamplePtr>& samples,
                             double price);

 private:
  // Sets the variables of one role.
  struct Move {
    int role;
    int value;
  };

  std::vector<Move> FindMoves(const std::vector<SamplePtr>& samples) const;
  SamplePtr Try(const Sample& from, Move move);
  SamplePtr Descend(SamplePtr sample, const std::vector<Move>& moves,
                    double price);

  const double limit_;
  Incumbent& incumbent_;
  Effort& effort_;
  // The variables that have one place in repeated parts.
  std::vector<std::vector<int>> roles_;
  std::vector<SamplePtr> ends_;  // Of all descents.
  double last_price_ = 0;
};

}  // namespace shardplan::solver

#endif  // SHARDPLAN_CORE_SOLVER_TUNING_H_
