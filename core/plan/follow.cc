#include "core/plan/follow.h"

#include <algorithm>
#include <optional>
#include <tuple>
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
          std::max(ReuseOf(tensor), LongestReuse(program_, tensor)));
    }
    decisions_.replayed.resize(program_.forward_nodes);
    return std::move(decisions_);
  }

 private:
  CopyReuse ReuseOf(int tensor) const {
    if (!program_.conventions) return reuse_;
    const bool again = program_.tensors[tensor].kind == TensorKind::kWeight
                           ? program_.conventions->zero == 3
                           : program_.conventions->regather_activations;
    return again ? CopyReuse::kWithinPass : CopyReuse::kAcrossMicrobatches;
  }

  bool CutsAccumulators() const {
    return program_.conventions
               ? program_.conventions->zero >= 2 && !program_.HasFlatBuffers()
               : reuse_ != CopyReuse::kAcrossMicrobatches;
  }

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
    if (node.role == Role::kAccumulate && CutsAccumulators()) {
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
      const auto [entry, is_new] = met_.try_emplace(QuestionOf(index, given));
      if (is_new) {
        ASSIGN_OR_RETURN(entry->second, CheapestThatMeetsPins(index, given));
      }
      strategy = entry->second;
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
    // Trainers add them up before the first kernel that reads them.
    if (program_.conventions && !program_.OpOf(forward).signature.is_view) {
      return strategy;
    }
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
          reshards_.Find(program_.nodes[index].inputs[slot],
                         given[slot].dist_attr, answer.inputs[slot].dist_attr));
      seconds += reshard.cost.seconds();
    }
    return seconds;
  }

  // All that CheapestThatMeetsPins depends on, which repeated layers share.
  using Question = std::tuple<int, std::vector<DistAttr>, std::vector<int>>;
  Question QuestionOf(int index, const TensorSpecs& given) const {
    Question question = {program_.nodes[index].op, {}, {}};
    auto& [op, placements, details] = question;
    for (const TensorSpec& input : given) placements.push_back(input.dist_attr);
    for (const int output : program_.nodes[index].outputs) {
      const Pin* const pin = program_.PinOf(output);
      if (pin) placements.push_back(pin->dist_attr);
      details.push_back(pin ? pin->open_mesh_dims.bits() : kNone);
    }
    for (const int input : program_.nodes[index].inputs) {
      if (input != kNone) details.push_back(context_.TariffOf(input));
    }
    return question;
  }

  // Whether no result is cut by a mesh dim that its pin has elsewhere.
  bool MayMeetPins(int index, const Strategy& strategy) const {
    const Signature& signature = program_.OpOf(index).signature;
    const Ids& outputs = program_.nodes[index].outputs;
    for (size_t slot = 0; slot < outputs.size(); ++slot) {
      const Pin* const pin = program_.PinOf(outputs[slot]);
      const Dims& dims = signature.outputs[slot].dims;
      for (int axis = 0; pin && axis < dims.size(); ++axis) {
        const MeshDimSet cutting =
            CutsOf(signature, strategy.cuts, dims[axis]).ToSet();
        if (!(cutting - pin->dist_attr.cuts[axis].ToSet() - pin->open_mesh_dims)
                 .empty()) {
          return false;
        }
      }
    }
    return true;
  }

  absl::StatusOr<Strategy> CheapestThatMeetsPins(int index,
                                                 const TensorSpecs& given) {
    StrategyOptions options = {.kept_kinds = pinned_kinds_};
    for (const TensorSpec& input : given) {
      options.kept_kinds |= KindsOf(input.dist_attr);
    }
    // Later cuts may take a mesh dim away from the rows that have arrived.
    if (!program_.OpOf(index).signature.routing) {
      options.explore = [&](const Strategy& strategy, FactorId, MeshDimSet) {
        return MayMeetPins(index, strategy);
      };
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
  absl::flat_hash_map<Question, Strategy> met_;
  Decisions decisions_;
};

}  // namespace

absl::StatusOr<Decisions> FollowPins(const PlanContext& context,
                                     CopyReuse reuse) {
  return Follower(context, reuse).Run();
}

}  // namespace shardplan
