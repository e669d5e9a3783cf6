#include "core/plan/labeling.h"

#include "absl/algorithm/container.h"
#include "core/cost/kernel_cost.h"

namespace shardplan {
namespace {

// Whether a read in the backward pass takes a copy from the forward pass.
bool TakesHeldCopy(const Timeline& timeline, const Labeling& labeling,
                   int read) {
  const int tensor = timeline.reads()[read].tensor;
  const int label = labeling.read[read];
  return label != labeling.produced[tensor] &&
         labeling.reuses[tensor] <= CopyReuse::kAlways &&
         absl::c_any_of(timeline.ReadsOf(tensor), [&](int other) {
           return timeline.reads()[other].moment < timeline.backward_begin() &&
                  labeling.read[other] == label;
         });
}

bool IsNeededLate(const Program& program, const Timeline& timeline,
                  const Labeling& labeling, int tensor) {
  return tensor != kNone &&
         absl::c_any_of(timeline.ReadsOf(tensor), [&](int index) {
           const Read& read = timeline.reads()[index];
           return read.moment >= timeline.backward_begin() &&
                  labeling.Runs(program.nodes[read.node]) &&
                  !TakesHeldCopy(timeline, labeling, index);
         });
}

}  // namespace

Labeling Label(const PlanContext& context, const Decisions& decisions,
               Placements& placements) {
  const Program& program = context.program;
  const std::vector<Read>& reads = context.timeline.reads();
  Labeling labeling = {std::vector<int>(program.tensors.size()),
                       std::vector<int>(reads.size()), decisions.reuses,
                       decisions.replayed};
  const auto label = [&](int tensor, const DistAttr& dist_attr) {
    return placements.Label(program.tensors[tensor].type, dist_attr);
  };
  for (int i = 0; i < program.input_count; ++i) {
    labeling.produced[i] = label(i, decisions.inputs[i]);
  }
  for (size_t i = 0; i < reads.size(); ++i) {
    if (reads[i].node != kNone) continue;
    labeling.read[i] = label(reads[i].tensor, decisions.outputs[reads[i].slot]);
  }
  size_t next = 0;
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    const TypedOp& op = program.OpOf(node);
    const Strategy& strategy = decisions.strategies[node];
    const Answer answer = Place(op.signature, strategy, op.inputs);
    for (; next < reads.size() && reads[next].node <= node; ++next) {
      const Read& read = reads[next];
      if (read.node == kNone) continue;
      labeling.read[next] =
          label(read.tensor, answer.inputs[read.slot].dist_attr);
    }
    const Ids& outputs = program.nodes[node].outputs;
    for (size_t slot = 0; slot < outputs.size(); ++slot) {
      if (outputs[slot] == kNone) continue;
      labeling.produced[outputs[slot]] =
          label(outputs[slot], answer.outputs[slot].dist_attr);
    }
    labeling.scratch.push_back(
        ScratchBytes(op.signature, strategy.cuts, context.mesh));
  }
  return labeling;
}

void SettleReplays(const Program& program, const Timeline& timeline,
                   Labeling& labeling) {
  for (int node = program.forward_nodes - 1; node >= 0; --node) {
    labeling.replayed[node] =
        program.nodes[node].replay != kNone &&
        (labeling.replayed[node] || program.MustReplay(node)) &&
        absl::c_any_of(program.nodes[node].outputs, [&](int output) {
          return IsNeededLate(program, timeline, labeling, output);
        });
  }
  // A view of a buffer that is held anyway may as well be held with it.
  for (int i = 0; i < std::ssize(timeline.reads()); ++i) {
    const Read& read = timeline.reads()[i];
    if (!IsReplayed(program, read) || ViewMadeBy(program, read) == kNone)
      continue;
    const int producer = program.tensors[read.tensor].producer;
    if (labeling.read[i] == labeling.produced[read.tensor]
            ? producer == kNone || !labeling.replayed[producer]
            : TakesHeldCopy(timeline, labeling, i)) {
      labeling.replayed[program.nodes[read.node].backward_of] = false;
    }
  }
}

}  // namespace shardplan
