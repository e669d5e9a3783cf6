// Follows a placed program through time: which reads reshard, and what is held.
// docs/guides/planning.md states the rules.
#ifndef SHARDPLAN_CORE_PLAN_LEDGER_H_
#define SHARDPLAN_CORE_PLAN_LEDGER_H_

#include <cstdint>
#include <vector>

#include "core/plan/labeling.h"
#include "core/plan/placements.h"
#include "core/program/program.h"
#include "core/program/timeline.h"

namespace shardplan {

enum class Access : uint8_t { kInPlace, kResharded, kReused, kNotRun };

struct Buffer {
  enum class Kind : uint8_t { kTensor, kCopy, kScratch };
  int tensor;  // kNone for a kernel's scratch.
  Kind kind;
  bool persistent;  // All microbatches share it.
  double bytes;
  Moments held;
};

struct Ledger {
  std::vector<Buffer> buffers;
  std::vector<Access> accesses;  // By read.
  std::vector<double> bytes;     // On the busiest process, by moment.
  // By chunk: the other microbatches in flight that its moments count.
  std::vector<const Schedule::Counts*> others;
};

Ledger Tally(const Program& program, const Timeline& timeline,
             const Placements& placements, const Labeling& labeling);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_LEDGER_H_
