// Writing many numbers, or many numbered names, in a few characters.
#ifndef SHARDPLAN_CORE_BASE_FOLDING_H_
#define SHARDPLAN_CORE_BASE_FOLDING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace shardplan {

// "0..3,7,16..40..8": as in a shell, a range includes its end and may have a
// step. No number is negative. Zeros pad each to `width` digits.
std::string FoldNumbers(absl::Span<const int64_t> numbers, int width = 0);

struct Named {
  std::string name;
  int kind;  // Only names of one kind are folded together.
};

struct Folded {
  std::string pattern;  // "layer{0..31}.norm{1,2}"
  int first;            // The position of the first name that it covers.
  int count;
};

// Joins names that differ only in their numbers. The patterns expand to exactly
// the given names, which are distinct. They come in the order of their first
// names, except that those differing only in their numbers stand together.
std::vector<Folded> FoldNames(absl::Span<const Named> names);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_BASE_FOLDING_H_
