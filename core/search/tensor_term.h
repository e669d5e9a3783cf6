// What one tensor's reshards cost in time and memory, as a term for the solver.
#ifndef SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
#define SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/program/timeline.h"
#include "core/search/lasting_index.h"
#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan {

// How one tensor is read. Its labels may be lasting: see LastingIndex.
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

// Its ports are the source, each reader and then any choice of reuse. A reader
// takes the source in place, or joins a *group* of readers with its placement,
// which pays for one copy in each span of the reuse. The term tries every way
// to group them, and every *horizon* h until which the source may live.
//
// With m[i] reader i's message, s the source's label and r a copy's:
//
//   copied[G](s) = min over r of  copies(G) * seconds(s, r)
//                     + rent(G) * bytes(r) + the sum of m[i](r) over i in G
//   served[{}](s) = 0
//   served[S](s)  = the least of these, with i the first reader in S:
//                     m[i](s) + served[S - i](s),       if i is done by h
//                     copied[G](s) + served[S - G](s),  for each G in S that
//                                       has i and makes its last copy by h
//   least(s)      = min over h of  rent(h) * bytes(s) + served[all](s)
//
// A buffer's rent is the sum of the multipliers while it is held. `least` is
// the answer for the source. For a reader, `served` leaves it out, and it then
// joins the source or each group in turn. So n readers with L labels take 2^n
// products of L x L, and not the L^n of trying all their labels.
//
// For example, a weight is stored sharded or whole, and gathering takes 3.
// Memory is free. Readers a and b send (5, 0) and (2, 0) for (sharded, whole).
// From sharded, both in place cost 5 + 2, and a copy for a alone costs 3 + 2,
// but a copy for both costs only 3. So `least` is (3, 0).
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
    int source_until = 0;     // When the last of them is made.
    double rent = 0;          // Per byte of one.
    double lasting_rent = 0;  // If some reader has a lasting label.
  };
  // A moment until which the source may live.
  struct Horizon {
    int until;
    double rent;
    bool lasting;
  };

  Sharing Share(CopyReuse reuse, int group,
                const solver::Multipliers& multipliers) const;

  LastingIndex LabelsOf(int port) const {
    const auto count = static_cast<int>(use_.bytes.size());
    return {count, ports()[port].label_count > count};
  }

  TensorUse use_;
  const Timeline& timeline_;
  // By reuse, then by group: a set of readers, as bits.
  std::vector<Sharing> sharings_;
  absl::InlinedVector<Horizon, 2> horizons_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
