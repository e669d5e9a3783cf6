// Prices a layout on a model that is cut down to one layer of each kind, with
// the code that prices any plan, and says what each segment contributes.
#ifndef SHARDPLAN_CORE_JOB_SAMPLE_H_
#define SHARDPLAN_CORE_JOB_SAMPLE_H_

#include <array>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/stop.h"
#include "core/job/job.h"
#include "core/plan/timing.h"
#include "core/rules/registry.h"

namespace shardplan {

// The embedding is of the first kind and the head of the last. Between them is
// a kind for each distinct layer.
struct SegmentKinds {
  explicit SegmentKinds(const Job& job);

  std::vector<Transformer::Layer> layers;  // Kind 1 and up.
  std::vector<int> of_segment;
  std::vector<int> counts;  // Of segments, by kind.
};

// One segment's forward or backward pass.
struct PhaseSample {
  Lanes lanes;
  // The most that is held beyond what the segments keep, what earlier ones have
  // saved, and what later ones have left. By whether there is a phase before,
  // and whether there is one after.
  std::array<std::array<double, 2>, 2> bytes = {};
  // Its weights move during the phase before, and its gradients during the one
  // after, if there are such phases.
  Lanes early, late;
  double early_bytes = 0, late_bytes = 0;

  bool operator==(const PhaseSample&) const = default;
};

struct SegmentSample {
  std::array<PhaseSample, 2> phases;  // Forward, then backward.
  double kept_bytes = 0;              // Throughout the step.
  double saved_bytes = 0;  // By each microbatch, for its backward pass.
  double left_bytes = 0;   // From its backward pass to the end.
  double table_bytes = 0;  // Of inputs that the layers of a chunk share.

  bool operator==(const SegmentSample&) const = default;
};

// What a segment's weights cost depends on few of a layout's fields, and what
// its activations cost on others. So layouts have such parts in common.
enum PartName : uint8_t {
  kActivations,
  kExpertActivations,
  kWeights,
  kExpertWeights,
  kPartCount
};

struct SegmentPart {
  std::array<Lanes, 2> lanes;  // With what moves early or late.
  double kept_bytes = 0;
  double saved_bytes = 0;
  double peak_bytes = 0;  // The most in its own phases, beside what is kept.
  // These two count the elements on all devices together.
  double parameters = 0;
  double largest_parameter = 0;
};
using Part = std::vector<SegmentPart>;  // By kind.

struct Sample {
  std::vector<SegmentSample> segments;  // By kind.
  std::array<Part, kPartCount> parts;
  // What a chunk sends on, without and with interleaving.
  std::array<Lanes, 2> sends;
  bool flat_buffers = false;
  bool moves_across_chunks = false;

  bool EstimatesAlike(const Sample& other) const {
    return segments == other.segments && sends == other.sends &&
           flat_buffers == other.flat_buffers &&
           moves_across_chunks == other.moves_across_chunks;
  }
};

// It holds for any virtual_stages and stage_layers. Of the job's microbatches,
// it only matters whether there are several.
absl::StatusOr<Sample> SampleLayout(const Job& job, const SegmentKinds& kinds,
                                    Layout layout, bool several_microbatches,
                                    const RuleRegistry& rules,
                                    const Stop& stop);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_JOB_SAMPLE_H_
