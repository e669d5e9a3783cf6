// What one tensor's reshards cost in time and memory, as a term for the solver.
#ifndef SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
#define SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/program/timeline.h"
#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan {

// A view's buffer belongs to the tensor that it views, whose term must know for
// how long the view is read. So a view may have twice its labels: the second
// half, the *lasting* ones, promise the buffer until a late moment.
struct TensorUse {
  // Reads that are always in one placement: a node's and its gradient's.
  struct Reader {
    absl::InlinedVector<int, 2> moments;
    int held_until;             // The buffer of its last read lives this long,
    int lasting_until = kNone;  // or with a lasting label, this long.
  };

  const solver::Matrix* seconds;
  absl::Span<const double> bytes;  // By label.
  absl::InlinedVector<Reader, 1> readers;
  // The labels of the last port, if there is more than one.
  absl::InlinedVector<CopyReuse, 3> reuses = {CopyReuse::kAlways};

  // The tensor as produced, the *source*, is paid for elsewhere until here.
  int source_paid_until = 0;
  bool owns_source = true;   // If not, it is paid for elsewhere throughout.
  int lasting_from = kNone;  // To live this long, it needs a lasting label.

  // Where the readers are only some of the tensor's: this term's share of the
  // cost, and when any reader first reads in each pass.
  double weight = 1;
  absl::InlinedVector<int, 2> first_reads;
};

// Its ports are the source, each reader and then any choice of reuse. Each
// group of readers that agree on a placement pays for one copy, so it tries
// every way to group them.
class TensorTerm : public solver::Term {
 public:
  static constexpr int kMaxReaders = 4;

  // Borrows `timeline` and the tables of `use`.
  TensorTerm(Ports ports, TensorUse use, const Timeline& timeline);

  void SetMultipliers(const solver::Multipliers& multipliers) override;
  int64_t Minimize(int target, Messages messages, double* least,
                   std::vector<double>& scratch) const override;

 private:
  class Minimizer;

  // The copies that a group of readers share, under one reuse.
  struct Sharing {
    int copies = 0;
    int source_until = 0;      // When the last of them is made.
    double price = 0;          // Per byte of one.
    double lasting_price = 0;  // If some reader has a lasting label.
  };
  // A moment until which the source may live.
  struct Horizon {
    int until;
    double price;
    bool lasting;
  };

  Sharing Share(CopyReuse reuse, int group,
                const solver::Multipliers& multipliers) const;

  TensorUse use_;
  const Timeline& timeline_;
  // By reuse, then by group: a set of readers, as bits.
  std::vector<Sharing> sharings_;
  absl::InlinedVector<Horizon, 2> horizons_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
