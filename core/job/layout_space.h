// The layouts that a job can have, as a tree that decides a few fields at each
// level. The stage_layers are not in it, unless the request or the trainer
// fixes them.
#ifndef SHARDPLAN_CORE_JOB_LAYOUT_SPACE_H_
#define SHARDPLAN_CORE_JOB_LAYOUT_SPACE_H_

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/limits.h"
#include "core/base/stop.h"
#include "core/job/job.h"

namespace shardplan {

// How far a layout is decided. The fields of later levels have any value.
enum class Decided : uint8_t {
  kDense,  // All that the other levels leave.
  kExperts,
  kZero,
  kVirtualStages,
};

inline Decided Next(Decided level) {
  return static_cast<Decided>(static_cast<int>(level) + 1);
}

using Degrees = std::array<int, 5>;
inline Degrees DegreesOf(const Layout& layout) {
  return {layout.tensor, layout.context, layout.pipeline, layout.expert,
          layout.expert_tensor};
}

class LayoutSpace {
 public:
  // Borrows `job` and `fixed`, which passes CheckLayout. The space has the
  // layouts that the trainer can run, or if there are none, all. It is an error
  // about "layout" if there is no layout at all.
  static absl::StatusOr<LayoutSpace> Create(const Job& job,
                                            const PartialLayout& fixed,
                                            const Stop& stop);

  // At Decided::kDense.
  const std::vector<Layout>& roots() const { return roots_; }
  // At the next level.
  std::vector<Layout> Children(const Layout& layout, Decided level);
  // Whether it has a descendant at the last level, with the fewest virtual
  // stages that it may have. No trainer needs more of those.
  bool HasLeaf(const Layout& layout, Decided level);

  bool has_several_degrees() const { return has_several_degrees_; }

 private:
  LayoutSpace(const Job& job, const PartialLayout& fixed);

  // Whether it passes CheckLayout. If not, this notes why.
  bool Passes(const PartialLayout& layout);
  absl::Status AddRoots(const Stop& stop);
  void AddRootsWith(PartialLayout layout);

  const std::vector<std::pair<int, int>>& ExpertDegrees(const Layout& layout);
  std::vector<Layout> Leaves(Layout layout, int64_t most_tries);
  // Stops at two.
  absl::StatusOr<int> CountDegrees(const Stop& stop);

  const Job* job_;
  const PartialLayout* fixed_;
  std::vector<int> device_divisors_;
  std::vector<int> batch_divisors_;
  std::vector<Layout> roots_;
  // By tensor, context and pipeline.
  std::map<std::array<int, 3>, std::vector<std::pair<int, int>>> experts_;
  bool only_runnable_ = true;
  bool has_several_degrees_ = false;
  absl::Status first_refusal_;
  int64_t refusals_ = 0;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_LAYOUT_SPACE_H_
