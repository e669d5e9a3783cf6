// What is known of each tensor's buffer before any placement is chosen.
#ifndef SHARDPLAN_CORE_SEARCH_LIFETIMES_H_
#define SHARDPLAN_CORE_SEARCH_LIFETIMES_H_

#include <vector>

#include "core/program/program.h"
#include "core/program/timeline.h"

namespace shardplan {

// Of a tensor as produced.
struct Lifetime {
  // Whether the buffer is counted as this tensor's. A view's is only if nothing
  // else reads what it views, which then hands it over.
  bool owned = true;
  int first_moment = 0;  // From which it is counted.
  int sure_until = 0;
  int reborn = kNone;  // When any replay produces it again.
  // Of a view that is not the owner: the first moment after the forward pass
  // until which it may be needed, if that is in doubt.
  int lasting_from = kNone;
};

std::vector<Lifetime> FindLifetimes(const Program& program,
                                    const Timeline& timeline);

// The moment until which the buffer that `read` reads surely lives on its
// account, and the one until which a lasting view would keep it, or kNone.
struct Hold {
  int until;
  int lasting_until = kNone;
};
Hold HoldOf(const Read& read, const Program& program,
            const std::vector<Lifetime>& lifetimes);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_SEARCH_LIFETIMES_H_
