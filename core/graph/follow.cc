#include "core/graph/follow.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/base/status_macros.h"
#include "core/graph/reshard_memo.h"
#include "core/graph/step_strategies.h"
#include "core/inference/enumerate.h"

namespace shardplan {
namespace {

class Follower {
 public:
  explicit Follower(const PlanningJob& job)
      : job_(job),
        program_(job.program),
        pinned_kinds_(PinnedKinds(job.program)),
        reshards_(job) {}

  absl::StatusOr<Decisions> Run() && {
    produced_.resize(program_.tensors.size());
    for (int input = 0; input < program_.input_count; ++input) {
      const Pin* const pin = program_.PinOf(input);
      produced_[input] =
          pin ? pin->dist_attr : program_.TypeOf(input).dist_attr;
      decisions_.inputs.push_back(produced_[input]);
    }
    for (int step = 0; step < std::ssize(program_.steps); ++step) {
      RETURN_IF_ERROR(Decide(step));
    }
    for (const Result& result : program_.results) {
      decisions_.results.push_back(
          result.gradient_of != kNone
              ? produced_[result.gradient_of]
              : result.pin.value_or(DistAttr{produced_[result.tensor].cuts}));
    }
    decisions_.holdings.resize(program_.tensors.size(), Holding::kThroughout);
    return std::move(decisions_);
  }

 private:
  Answer PlaceStep(int step, const Strategy& strategy) {
    const Kernel& kernel = program_.KernelOf(step);
    job_.meter.Add(8 + 2 * std::ssize(kernel.inputs) +
                   2 * std::ssize(kernel.output_types));
    return Place(kernel.signature, strategy, kernel.inputs);
  }

  absl::Status Decide(int index) {
    const Step& step = program_.steps[index];
    const Kernel& kernel = program_.KernelOf(index);
    TensorSpecs given = kernel.inputs;
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (given[slot].absent) continue;
      given[slot].dist_attr = produced_[step.inputs[slot]];
    }
    Strategy strategy = program_.IsTied(index)
                            ? FollowForward(index, given)
                            : Propagate(kernel.signature, job_.mesh,
                                        Direction::kForward, given);
    Answer answer = PlaceStep(index, strategy);
    if (!MeetsPins(program_, index, answer)) {
      ASSIGN_OR_RETURN(strategy, CheapestThatMeetsPins(index, given));
      answer = PlaceStep(index, strategy);
    }
    for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
      if (step.outputs[slot] == kNone) continue;
      produced_[step.outputs[slot]] = answer.outputs[slot].dist_attr;
    }
    decisions_.strategies.push_back(std::move(strategy));
    return job_.meter.Check();
  }

  // Partial sums that all the results' gradients hold pass through.
  Strategy FollowForward(int index, const TensorSpecs& given) {
    const int forward = program_.steps[index].backward_of;
    const Kernel& kernel = program_.KernelOf(index);
    const GradientTie tie(kernel, job_.mesh);
    Strategy strategy =
        tie.Follow(PlaceStep(forward, decisions_.strategies[forward]));
    MeshDimSet summed;
    for (const int mesh_dim : tie.SummableDims(strategy)) {
      bool held = true;
      for (size_t slot = 0; slot < given.size(); ++slot) {
        if (kernel.signature.inputs[slot].linear_groups.empty()) continue;
        held &= given[slot].dist_attr.partials[mesh_dim] == Reduce::kSum;
      }
      if (held) summed.insert(mesh_dim);
    }
    return GradientTie::WithSumsKept(std::move(strategy), summed);
  }

  absl::StatusOr<double> SecondsOf(int index, const Strategy& strategy,
                                   const TensorSpecs& given,
                                   const Answer& answer) {
    const Kernel& kernel = program_.KernelOf(index);
    const Cluster& cluster = job_.pricing.cluster;
    double seconds =
        KernelCost(kernel.signature, strategy, job_.mesh, cluster).seconds();
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (given[slot].absent || kernel.signature.inputs[slot].shape_only) {
        continue;
      }
      ASSIGN_OR_RETURN(
          const Reshard reshard,
          reshards_.Find(kernel.input_types[slot], given[slot].dist_attr,
                         answer.inputs[slot].dist_attr));
      seconds += reshard.cost.seconds();
    }
    return seconds;
  }

  absl::StatusOr<Strategy> CheapestThatMeetsPins(int index,
                                                 const TensorSpecs& given) {
    StrategyOptions options = {.kept_kinds = pinned_kinds_};
    for (const TensorSpec& input : given) {
      options.kept_kinds |= KindsOf(input.dist_attr);
    }
    std::optional<Strategy> best;
    double least = 0;
    const auto consider = [&](const Strategy& strategy) -> absl::Status {
      const Answer answer = PlaceStep(index, strategy);
      if (MeetsPins(program_, index, answer)) {
        ASSIGN_OR_RETURN(const double seconds,
                         SecondsOf(index, strategy, given, answer));
        if (!best || seconds < least) {
          best = strategy;
          least = seconds;
        }
      }
      return job_.meter.Check();
    };
    absl::Status status;
    ForEachStrategy(program_.KernelOf(index).signature, job_.mesh, options,
                    [&](const Strategy& strategy) {
                      status = consider(strategy);
                      return status.ok();
                    });
    RETURN_IF_ERROR(status);
    if (!best) return UnmetPins(job_, index);
    return *std::move(best);
  }

  const PlanningJob& job_;
  const Program& program_;

  const ReduceSet pinned_kinds_;
  std::vector<DistAttr> produced_;  // By tensor.
  ReshardMemo reshards_;
  Decisions decisions_;
};

}  // namespace

absl::StatusOr<Decisions> FollowPins(const PlanningJob& job) {
  return Follower(job).Run();
}

}  // namespace shardplan
