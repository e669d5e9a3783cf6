// A picture of which processes hold which block of a matrix.
#ifndef SHARDPLAN_CLIENT_CLI_BLOCK_GRID_H_
#define SHARDPLAN_CLIENT_CLI_BLOCK_GRID_H_

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace shardplan::cli {

// Part of one tensor dim. A size of -1 is all of a dim of unknown size.
struct Range {
  int64_t offset;
  int64_t size;

  auto operator<=>(const Range&) const = default;
};

// As a NumPy slice: "4:8", or ":".
std::string FormatRange(const Range& range);

struct Block {
  int64_t process_id;
  std::vector<Range> ranges;  // One or two: a vector is drawn as one row.
};

// A cell per distinct block with its holders' ids, then the processes whose
// blocks are empty. A grid too large for a terminal loses its middle to "...".
std::string DrawBlocks(absl::Span<const Block> blocks);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_BLOCK_GRID_H_
