#include "core/plan/follow.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/status_macros.h"
#include "core/inference/enumerate.h"
#include "core/placement/local.h"
#include "core/plan/node_strategies.h"
#include "core/plan/reshard_memo.h"

namespace shardplan {
namespace {

class Follower {
 public:
  Follower(const PlanContext& context, CopyReuse reuse)
      : context_(context),
        reuse_(reuse),
        program_(context.program),
        pinned_kinds_(PinnedKinds(context.program)),
        reshards_(context) {}

  absl::StatusOr<Decisions> Run() && {
    produced_.resize(program_.tensors.size());
    for (int input = 0; input < program_.input_count; ++input) {
      const Pin* const pin = program_.PinOf(input);
      produced_[input] =
          pin ? pin->dist_attr : program_.TypeOf(input).dist_attr;
      decisions_.inputs.push_back(produced_[input]);
    }
    for (const Output& output : program_.outputs) {
      if (output.gradient_of != kNone)
        parameters_[output.tensor] = output.gradient_of;
    }
    for (int node = 0; node < std::ssize(program_.nodes); ++node) {
      RETURN_IF_ERROR(Decide(node));
    }
    for (const Output& output : program_.outputs) {
      decisions_.outputs.push_back(EndOf(output));
    }
    for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
      decisions_.reuses.push_back(
          std::max(reuse_, LongestReuse(program_, tensor)));
    }
    decisions_.replayed.resize(program_.forward_nodes);
    return std::move(decisions_);
  }

 private:
  // An output without a pin stays cut as it was produced.
  DistAttr EndOf(const Output& output) const {
    if (output.gradient_of != kNone) return produced_[output.gradient_of];
    if (output.pin) return *output.pin;
    DistAttr settled = {produced_[output.tensor].cuts};
    if (!context_.dtensor_compatible) return settled;
    return ForDTensor(context_.mesh, program_.TypeOf(output.tensor).shape,
                      settled);
  }

  Strategy Follow(int index, const TensorSpecs& given) {
    const Node& node = program_.nodes[index];
    const Signature& signature = program_.OpOf(index).signature;
    if (node.role == Role::kGradient) return FollowForward(index, given);
    if (node.role == Role::kReplay)
      return decisions_.strategies[node.backward_of];
    if (node.role == Role::kGiven) {
      return CutLike(signature, EndOf(program_.outputs[node.given_for]));
    }
    if (node.role == Role::kAccumulate &&
        reuse_ != CopyReuse::kAcrossMicrobatches) {
      return CutLike(signature, produced_[parameters_.at(node.outputs[0])]);
    }
    return Propagate(signature, context_.mesh, Direction::kForward, given);
  }

  Answer PlaceNode(int node, const Strategy& strategy) {
    const TypedOp& op = program_.OpOf(node);
    context_.meter.Add(8 + 2 * std::ssize(op.inputs) +
                       2 * std::ssize(op.output_types));
    return Place(op.signature, strategy, op.inputs);
  }

  absl::Status Decide(int index) {
    const Node& node = program_.nodes[index];
    const TypedOp& op = program_.OpOf(index);
    TensorSpecs given = op.inputs;
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (given[slot].absent) continue;
      given[slot].dist_attr = produced_[node.inputs[slot]];
    }
    Strategy strategy = Follow(index, given);
    Answer answer = PlaceNode(index, strategy);
    if (!MeetsPins(program_, index, answer)) {
      ASSIGN_OR_RETURN(strategy, CheapestThatMeetsPins(index, given));
      answer = PlaceNode(index, strategy);
    }
    for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
      if (node.outputs[slot] == kNone) continue;
      produced_[node.outputs[slot]] = answer.outputs[slot].dist_attr;
    }
    decisions_.strategies.push_back(std::move(strategy));
    return context_.meter.Check();
  }

  // Partial sums that all the results' gradients hold pass through.
  Strategy FollowForward(int index, const TensorSpecs& given) {
    const int forward = program_.nodes[index].backward_of;
    const TypedOp& op = program_.OpOf(index);
    const GradientTie tie(op, context_.mesh);
    Strategy strategy =
        tie.Follow(PlaceNode(forward, decisions_.strategies[forward]));
    MeshDimSet summed;
    for (const int mesh_dim : tie.SummableDims(strategy)) {
      bool held = true;
      for (size_t slot = 0; slot < given.size(); ++slot) {
        if (op.signature.inputs[slot].linear_groups.empty()) continue;
        held &= given[slot].dist_attr.partials[mesh_dim] == Reduce::kSum;
      }
      if (held) summed.insert(mesh_dim);
    }
    return GradientTie::WithSumsKept(std::move(strategy), summed);
  }

  absl::StatusOr<double> SecondsOf(int index, const Strategy& strategy,
                                   const TensorSpecs& given,
                                   const Answer& answer) {
    const TypedOp& op = program_.OpOf(index);
    const Cluster& cluster = context_.pricing.cluster;
    double seconds =
        KernelCost(op.signature, strategy.cuts, context_.mesh, cluster)
            .seconds();
    for (size_t slot = 0; slot < given.size(); ++slot) {
      if (given[slot].absent || op.signature.inputs[slot].shape_only) {
        continue;
      }
      ASSIGN_OR_RETURN(
          const Reshard reshard,
          reshards_.Find(op.input_types[slot], given[slot].dist_attr,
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
      const Answer answer = PlaceNode(index, strategy);
      if (MeetsPins(program_, index, answer)) {
        ASSIGN_OR_RETURN(const double seconds,
                         SecondsOf(index, strategy, given, answer));
        if (!best || seconds < least) {
          best = strategy;
          least = seconds;
        }
      }
      return context_.meter.Check();
    };
    absl::Status status;
    ForEachStrategy(program_.OpOf(index).signature, context_.mesh, options,
                    [&](const Strategy& strategy) {
                      status = consider(strategy);
                      return status.ok();
                    });
    RETURN_IF_ERROR(status);
    if (!best) return UnmetPins(context_, index);
    return *std::move(best);
  }

  const PlanContext& context_;
  const CopyReuse reuse_;
  const Program& program_;

  const ReduceSet pinned_kinds_;
  std::vector<DistAttr> produced_;            // By tensor.
  absl::flat_hash_map<int, int> parameters_;  // By gradient.
  ReshardMemo reshards_;
  Decisions decisions_;
};

}  // namespace

absl::StatusOr<Decisions> FollowPins(const PlanContext& context,
                                     CopyReuse reuse) {
  return Follower(context, reuse).Run();
}

}  // namespace shardplan
