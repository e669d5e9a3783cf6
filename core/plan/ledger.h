// Follows a placed program through time: which reads reshard, and what is held.
// docs/guides/planning.md states the rules.
#ifndef SHARDPLAN_CORE_PLAN_LEDGER_H_
#define SHARDPLAN_CORE_PLAN_LEDGER_H_

#include <cstdint>
#include <vector>

#include "core/plan/placements.h"
#include "core/program/program.h"
#include "core/program/timeline.h"

namespace shardplan {

// A plan in numbers: where each tensor lies, and where each read wants it.
struct Labeling {
  std::vector<int> produced;      // Labels, by tensor.
  std::vector<int> read;          // Labels, by read.
  std::vector<CopyReuse> reuses;  // By tensor.
};

enum class Access : uint8_t { kInPlace, kResharded, kReused };

struct Buffer {
  int tensor;
  bool is_copy;
  double bytes;
  // It is held at both of these.
  int first_moment;
  int last_moment;
};

struct Ledger {
  std::vector<Buffer> buffers;
  std::vector<Access> accesses;  // By read.
  std::vector<double> bytes;     // On the busiest process, by moment.
};

Ledger Tally(const Program& program, const Timeline& timeline,
             const Placements& placements, const Labeling& labeling);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_LEDGER_H_
