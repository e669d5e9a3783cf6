#ifndef SHARDPLAN_CORE_INFERENCE_INPUT_RESHARDS_H_
#define SHARDPLAN_CORE_INFERENCE_INPUT_RESHARDS_H_

#include <deque>
#include <optional>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/base/stop.h"
#include "core/inference/strategy.h"
#include "core/reshard/search.h"

namespace shardplan {

// The reshards of one call's present inputs, each planned once. Inputs that are
// alike share theirs. All arguments must outlive it.
class InputReshards {
 public:
  InputReshards(const Signature& signature, absl::Span<const TensorSpec> given,
                const ProcessMesh& mesh, const Cluster& cluster,
                WorkMeter& meter);

  // One for each given input, as `strategy` needs them. Those not yet known are
  // planned as PlanReshard would.
  absl::StatusOr<std::vector<Reshard>> For(const Strategy& strategy);

  // The reshard of one input among many that will be asked for. May give null
  // if it takes more than `most_seconds`.
  absl::StatusOr<const Reshard*> To(size_t input, const DistAttr& target,
                                    double most_seconds);

  // No more than that reshard takes, without a search.
  double LeastSeconds(size_t input, const DistAttr& target);

  // No more than any reshard takes that gives up what `input` has on
  // `mesh_dims`.
  double LeastSeconds(size_t input, MeshDimSet mesh_dims) const;

 private:
  struct Source {
    const TensorSpec* tensor;
    PathEnds ends;
    std::optional<ReshardSearch> search;
    absl::node_hash_map<DistAttr, Reshard> known;
  };

  ReshardSearch& SearchFrom(Source& source);

  const Signature& signature_;
  const ProcessMesh& mesh_;
  const Cluster& cluster_;
  WorkMeter& meter_;
  std::deque<Source> sources_;
  std::vector<Source*> source_of_;  // Per given input. Null if it is absent.
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_INFERENCE_INPUT_RESHARDS_H_
