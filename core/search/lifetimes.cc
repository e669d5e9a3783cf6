#include "core/search/lifetimes.h"

#include <algorithm>

namespace shardplan {

Hold HoldOf(const Read& read, const Program& program,
            const std::vector<Lifetime>& lifetimes) {
  const int view = ViewMadeBy(program, read);
  if (view == kNone || lifetimes[view].owned) return {read.until};
  const Lifetime& lifetime = lifetimes[view];
  if (IsReplayed(program, read)) {
    return {std::max(read.until, lifetime.lasting_from)};
  }
  return {lifetime.sure_until,
          lifetime.reborn == kNone ? lifetime.lasting_from : kNone};
}

std::vector<Lifetime> FindLifetimes(const Program& program,
                                    const Timeline& timeline) {
  const auto count = static_cast<int>(program.tensors.size());
  const int end = timeline.moments() - 1;
  std::vector<Lifetime> lifetimes(count);
  for (int tensor = 0; tensor < count; ++tensor) {
    Lifetime& lifetime = lifetimes[tensor];
    const Ids& reads = timeline.ReadsOf(tensor);
    const Tensor& own = program.tensors[tensor];
    const int born = timeline.BirthOf(tensor);
    lifetime.first_moment = std::max(lifetime.first_moment, born);
    lifetime.sure_until = own.persistent  ? end
                          : reads.empty() ? born
                                          : timeline.reads()[reads[0]].moment;
    if (own.producer != kNone && program.nodes[own.producer].replay != kNone) {
      lifetime.reborn = timeline.MomentOf(program.nodes[own.producer].replay);
      if (lifetime.sure_until > lifetime.reborn) lifetime.sure_until = born;
    }
    for (const int index : reads) {
      const Read& read = timeline.reads()[index];
      const int view = ViewMadeBy(program, read);
      if (view == kNone || IsReplayed(program, read)) continue;
      lifetimes[view].first_moment = read.moment + 1;
      lifetimes[view].owned = lifetime.owned && !own.persistent &&
                              read.flight.last <= read.moment &&
                              reads.size() == 1 &&
                              ElementCount(program.TypeOf(view).shape) ==
                                  ElementCount(program.TypeOf(tensor).shape);
    }
  }

  const int late = std::min(timeline.backward_begin(), end);
  for (int tensor = count - 1; tensor >= 0; --tensor) {
    Lifetime& lifetime = lifetimes[tensor];
    if (lifetime.owned || lifetime.sure_until >= late) continue;
    for (const int index : timeline.ReadsOf(tensor)) {
      const Read& read = timeline.reads()[index];
      const Hold hold = HoldOf(read, program, lifetimes);
      for (const int moment : {read.moment, hold.until, hold.lasting_until}) {
        if (moment < late) continue;
        lifetime.lasting_from = lifetime.lasting_from == kNone
                                    ? moment
                                    : std::min(lifetime.lasting_from, moment);
      }
    }
    // A gradient node has no variable of its own to carry the bit.
    if (program.IsGradient(program.tensors[tensor].producer)) {
      lifetime.lasting_from = kNone;
    }
  }
  return lifetimes;
}

}  // namespace shardplan
