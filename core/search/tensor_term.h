// What one tensor's reshards cost in time and memory, as a term for the solver.
#ifndef SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
#define SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/program/timeline.h"
#include "core/search/late_index.h"
#include "core/search/rent_shares.h"
#include "core/solver/matrix.h"
#include "core/solver/problem.h"

namespace shardplan {

// How one tensor is read. Its labels may be late: see LateIndex.
struct TensorUse {
  struct Use {
    int moment;
    int until;  // What it reads is held this long.
    // Of a reshard for it.
    Moments flight;
    const solver::Weight* weight;
    const solver::Weight* once_weight;  // If it is held across microbatches.
  };
  using Uses = absl::InlinedVector<Use, 2>;
  // Reads that are always in one placement: a node's, its gradient's and its
  // replay's. With a late label it reads more, or holds for longer.
  struct Reader {
    Uses plain;
    Uses late;  // Empty if it has no such labels.
  };

  const solver::Matrix* seconds;
  absl::Span<const double> bytes;  // By label.
  absl::InlinedVector<Reader, 1> readers;
  // The labels of the last port, if there is more than one.
  absl::InlinedVector<CopyReuse, 4> reuses = {CopyReuse::kAlways};
  // A reshard that takes longer than this communicates, and needs a buffer.
  double local_seconds = 0;

  // The tensor as produced, the *source*, is paid for elsewhere until these:
  // with a plain label from its birth, and with a late one from its replay.
  int born = 0;
  int paid_until = 0;
  int late_paid_until = 0;
  bool owns_source = true;  // If not, it is paid for elsewhere throughout.
  int late_from = kNone;    // To live this long, it needs a late label.

  // Where the readers are only some of the tensor's: this term's share of the
  // cost, when any reader first reads in each pass, and all their weights.
  double share = 1;
  absl::InlinedVector<int, 2> first_reads;
  std::vector<std::pair<const solver::Weight*, const solver::Weight*>> weights;
  // Whether no two readers read at one moment. Copies that are never reused are
  // then this term's alone, and it pays for them in full.
  bool reads_apart = false;
  // By reuse, if the terms share the tensor's cost.
  std::shared_ptr<const std::vector<RentShares>> rent_shares;
};

// Its ports are the source, each reader and then any choice of reuse. A reader
// takes the source in place, or joins a *group* of readers with its placement,
// which pays for one copy in each span of the reuse. The term tries every way
// to group them, and every *horizon* h until which the source may live.
//
// With m[i] reader i's message, s the source's label and r a copy's:
//
//   copied[G](s) = min over r of  copies(G) * seconds(s, r)
//                     + flights(G) * buffer(s, r) + rent(G) * bytes(r)
//                     + the sum of m[i](r) over i in G
//   served[{}](s) = 0
//   served[S](s)  = the least of these, with i the first reader in S:
//                     m[i](s) + served[S - i](s),       if i is done by h
//                     copied[G](s) + served[S - G](s),  for each G in S that
//                                       has i and makes its last copy by h
//   least(s)      = min over h of  rent(h) * bytes(s) + served[all](s)
//
// A buffer's rent is the sum of the multipliers while it is held. A group also
// says which of its readers are late. `least` is the answer for the source. For
// a reader, `served` leaves it out, and it then joins the source or each group
// in turn. So n readers with L labels take about 2^n products of L x L, and not
// the L^n of trying all their labels.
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
    uint8_t reuse;
    uint8_t group;  // A set of readers, as bits.
    uint8_t late;   // Likewise.
    // How many sharings, from this one on, differ only in `late` and `rent`.
    // They share one product.
    uint8_t alike = 1;
    int source_until = 0;  // When the last copy has arrived.
    double copies = 0;     // Each by its weight.
    double flights = 0;    // The rent per byte of the collectives' buffers.
    double rent = 0;       // Per byte of the copies.
  };
  // A moment until which the source may live.
  struct Horizon {
    int until;
    double rent;  // With a plain label. It may be forbidden.
    double late_rent;
  };

  // For a buffer that is held from `first`, as one that was made at `born`.
  double Rent(const solver::Multipliers& multipliers, int born, int first,
              int last) const;
  void Share(const solver::Multipliers& multipliers, Sharing& sharing) const;
  void FindHorizons(const solver::Multipliers& multipliers);
  LateIndex LabelsOf(int port) const {
    const auto count = static_cast<int>(use_.bytes.size());
    return {count, ports()[port].label_count > count};
  }

  TensorUse use_;
  const Timeline& timeline_;
  // By reader: until when it needs a source that it reads in place.
  std::array<int, kMaxReaders> plain_until_ = {};
  std::array<int, kMaxReaders> late_until_ = {};
  std::vector<Sharing> sharings_;  // By reuse, then by group.
  absl::InlinedVector<Horizon, 2> horizons_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_TENSOR_TERM_H_
