// Lower bounds on layouts that have not been sampled, from the parts of those
// that have. docs/internals/search.md says why they hold.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_BOUNDS_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_BOUNDS_H_

#include <array>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/job/layout_space.h"
#include "core/job/sample.h"

namespace shardplan {

class LayoutBounds {
 public:
  // Borrows the first two. Parts that layouts have in common may differ a
  // little, as where a mesh with more dims lets a reshard take other steps. So
  // each bound is lowered by the share `margin`.
  LayoutBounds(const Job& job, const SegmentKinds& kinds, double margin);

  // Borrows `sample`.
  void Learn(const Layout& layout, bool several_microbatches,
             const Sample& sample);

  // A layout whose sample, with several microbatches, would tell what `level`
  // adds to this one and to others. Nothing if that is known.
  std::optional<Layout> ProbeFor(const Layout& layout, Decided level);

  // No layout under this one takes less memory, and none that fits takes less
  // time.
  struct Bound {
    double peak_bytes = 0;
    double seconds = 0;
  };
  Bound Of(const Layout& layout, Decided level);

 private:
  using Key = std::array<int, 8>;
  // A sample's part, times a factor.
  struct Scaled {
    const Part* part = nullptr;
    double factor = 0;
    double total = 0;  // Its seconds or its bytes, in the whole model.
  };
  // The best that the known parts say of some activations.
  struct Floor {
    size_t seen = 0;
    Scaled time, memory;
    bool probed = false;
  };
  struct Known {
    Layout layout;
    const Part* part;
  };

  // Whether each of its groups lies within a node, or fills whole ones.
  bool IsAligned(const Layout& layout) const;
  // Whether a mesh dim that ends at `boundary` lets the group of the devices
  // from `inner` to `outer` reshard first within nodes and then across them.
  // That can be quicker than one collective.
  bool Divides(int boundary, int inner, int outer) const;
  // Whether that happens to a group that gathers or sums the part's
  // activations.
  bool IsDivided(PartName name, const Layout& layout) const;
  bool IsPlainer(PartName name, const Layout& known,
                 const Layout& layout) const;
  Key WeightsKey(PartName name, const Layout& layout,
                 bool several_microbatches) const;
  const Floor& FloorOf(PartName name, const Layout& layout);
  void AddActivations(PartName name, const Layout& layout);
  void AddWeights(PartName name, const Layout& layout, Decided level);
  // Of the model in `sum_`.
  Bound BoundStages(const Schedule& schedule);

  const Job& job_;
  const SegmentKinds& kinds_;
  const double sure_share_;
  // The layers with experts, or those without, whichever are more.
  std::vector<int> usual_kinds_;
  int usual_layers_ = 0;
  const Sample* first_ = nullptr;
  // By whether there is a pipeline and by ZeRO level, if a sample has shown it.
  std::array<std::array<bool, 4>, 2> flat_buffers_ = {};
  // These are by part.
  std::array<std::vector<Known>, kWeights> activations_;
  std::array<absl::flat_hash_map<Key, Floor>, kWeights> floors_;
  std::array<absl::flat_hash_map<Key, const Part*>, kPartCount> weights_;
  Part sum_;
  std::vector<double> room_;  // In usual layers, by stage.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_BOUNDS_H_
