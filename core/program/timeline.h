// The order in which a program reads its tensors. Each node has a *moment*, and
// so has each output's reshard.
#ifndef SHARDPLAN_CORE_PROGRAM_TIMELINE_H_
#define SHARDPLAN_CORE_PROGRAM_TIMELINE_H_

#include <cstdint>
#include <vector>

#include "core/program/program.h"

namespace shardplan {

// Whether a reader takes a resharded copy that an earlier one made. Making it
// again takes time and saves memory, as FSDP's reshard after forward does. The
// values go from the longest hold to the shortest.
enum class CopyReuse : uint8_t {
  kAcrossMicrobatches,
  kAlways,
  kWithinPass,
  kNever,
};

// The longest that a plan may hold the tensor's copies.
CopyReuse LongestReuse(const Program& program, int tensor);

// Whether weights and gradients may also move during another chunk's pass in
// the same direction, as they may within a flat buffer.
bool MovesAcrossChunks(const Program& program);

// From one moment to another, with both.
struct Moments {
  int first;
  int last;
};

// The moments of one segment's forward nodes, or of its backward nodes.
struct Phase {
  Moments moments;
  int chunk;
  bool backward;
};

// A use of a tensor's values. A shape-only operand is none.
struct Read {
  int tensor;
  int moment;
  int node;   // kNone for an output.
  int slot;   // Among the node's inputs, or among the program's outputs.
  int until;  // What it reads is held this long.
  // If it reshards: when that is in flight, and any phase whose kernels hide
  // it. The flight is then that phase, and does not include the read.
  Moments flight;
  int beside = kNone;
};

class Timeline {
 public:
  explicit Timeline(const Program& program);

  int moments() const { return moments_; }
  int MomentOf(int node) const { return node_moments_[node]; }
  // The last node that has run by then, or kNone.
  int NodeAt(int moment) const;
  // The first moment of the backward pass, or else moments().
  int backward_begin() const { return backward_begin_; }
  // When the tensor is first produced or received.
  int BirthOf(int tensor) const { return births_[tensor]; }

  const std::vector<Phase>& phases() const { return phases_; }  // In order.
  int PhaseAt(int moment) const { return phase_at_[moment]; }
  int ChunkAt(int moment) const { return phases_[PhaseAt(moment)].chunk; }

  const std::vector<Read>& reads() const { return reads_; }  // In order.
  // Into reads(), in order.
  const Ids& ReadsOf(int tensor) const { return reads_of_[tensor]; }

  // Reads share a copy if their moments have one span.
  int SpanOf(CopyReuse reuse, int moment) const {
    if (reuse == CopyReuse::kNever) return moment;
    return reuse == CopyReuse::kWithinPass && moment >= backward_begin_ ? 1 : 0;
  }

  // Whether a buffer that lives this long is *saved* for the backward pass. A
  // stage has such a buffer for each microbatch in flight.
  bool Saves(Moments held) const {
    return held.first < backward_begin_ && backward_begin_ <= held.last;
  }
  // Each chunk's forward pass, and each one's backward pass, as one phase.
  const std::vector<Phase>& passes() const { return passes_; }
  // As Schedule::OthersInFlight says.
  const std::vector<Schedule::Counts>& OthersInFlight(int chunk) const {
    return others_[chunk];
  }
  // Calls `visit(moments, count)` for how many other microbatches have the
  // saved buffer that was made at `born`, when the most are in flight.
  template <typename Visit>
  void ForEachPassInFlight(int born, Visit visit) const {
    for (const Phase& pass : passes_) {
      const int count = others_[pass.chunk][0][ChunkAt(born)];
      if (count > 0) visit(pass.moments, count);
    }
  }

 private:
  void FindHolds(const Program& program);

  int moments_ = 0;
  int backward_begin_ = 0;
  std::vector<int> node_moments_;
  std::vector<int> births_;
  std::vector<Phase> phases_;
  std::vector<Phase> passes_;
  std::vector<int> phase_at_;  // By moment.
  std::vector<Read> reads_;
  std::vector<Ids> reads_of_;
  std::vector<std::vector<Schedule::Counts>> others_;
};

// The tensor that shares the buffer which `read` reads, if its node is a view.
// Otherwise kNone.
int ViewMadeBy(const Program& program, const Read& read);

// Whether a plan may leave the read out, with its node.
inline bool IsReplayed(const Program& program, const Read& read) {
  return read.node != kNone && program.nodes[read.node].role == Role::kReplay;
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_TIMELINE_H_
