// The order in which a program reads its tensors. Each node has a *moment*, and
// so has each output's reshard.
#ifndef SHARDPLAN_CORE_PROGRAM_TIMELINE_H_
#define SHARDPLAN_CORE_PROGRAM_TIMELINE_H_

#include <cstdint>
#include <vector>

#include "core/program/program.h"

namespace shardplan {

// Whether a reader takes a resharded copy that an earlier one made. Making it
// again takes time and saves memory, as FSDP's reshard after forward does.
enum class CopyReuse : uint8_t { kAlways, kWithinPass, kNever };

// A use of a tensor's values. A shape-only operand is none.
struct Read {
  int tensor;
  int moment;
  int node;  // kNone for an output.
  int slot;  // Among the node's inputs, or among the program's outputs.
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

  const std::vector<Read>& reads() const { return reads_; }  // In order.
  // Into reads(), in order.
  const Ids& ReadsOf(int tensor) const { return reads_of_[tensor]; }

  // Reads share a copy if their moments have one span.
  int SpanOf(CopyReuse reuse, int moment) const {
    if (reuse == CopyReuse::kNever) return moment;
    return reuse == CopyReuse::kWithinPass && moment >= backward_begin_ ? 1 : 0;
  }

 private:
  int moments_ = 0;
  int backward_begin_ = 0;
  std::vector<int> node_moments_;
  std::vector<Read> reads_;
  std::vector<Ids> reads_of_;
};

// The tensor that shares the buffer which `read` reads, if its node is a view.
// Otherwise kNone.
int ViewMadeBy(const Program& program, const Read& read);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PROGRAM_TIMELINE_H_
