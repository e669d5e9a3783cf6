#include "core/plan/timing.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

// Unfused, Adam is eight kernels that move 80 bytes for an element, and not 28.
constexpr double kUnfusedAdamPasses = 80.0 / 28;
// A trainer also reads each gradient for its norm, scales it and clears it.
constexpr double kGradientPasses = 4;

double Busy(const Lanes& lanes) {
  return std::max(lanes.kernels, lanes.launches);
}

}  // namespace

PhaseTime TimeOf(const Lanes& lanes, int rounds, double contention) {
  const auto together = [contention](double kernels, double beside) {
    return std::max(kernels + contention * beside, beside);
  };
  const double usual = together(Busy(lanes), lanes.beside);
  return {usual + lanes.sends,
          together(rounds * Busy(lanes),
                   rounds * lanes.beside + lanes.beside_once) -
              rounds * usual + lanes.alone_once};
}

void TimeSheet::Add(const Charge& charge) {
  (charge.beside == kNone ? At(charge.moment) : phases_[charge.beside]) +=
      charge.lanes;
}

StageTime TimeSheet::Total(const Schedule& schedule) const {
  StageTime time = {std::vector<double>(schedule.chunks),
                    std::vector<double>(schedule.chunks)};
  for (size_t i = 0; i < phases_.size(); ++i) {
    const auto [moments, chunk, backward] = timeline_->phases()[i];
    const auto [each, once] = TimeOf(phases_[i], rounds_, contention_);
    (backward ? time.backward_seconds : time.forward_seconds)[chunk] += each;
    (backward ? time.after_seconds : time.before_seconds) += once;
  }
  return time;
}

double TimeSheet::HiddenSeconds(const Schedule& schedule) const {
  const auto hidden = [this](double kernels, double beside) {
    return std::min((1 - contention_) * beside, kernels);
  };
  double seconds = 0;
  for (const Lanes& lanes : phases_) {
    seconds +=
        (schedule.microbatches - rounds_) * hidden(Busy(lanes), lanes.beside) +
        hidden(rounds_ * Busy(lanes),
               rounds_ * lanes.beside + lanes.beside_once);
  }
  return seconds;
}

double TimeSheet::WaitingSeconds(const Schedule& schedule) const {
  double seconds = 0;
  for (const Lanes& lanes : phases_) seconds += Busy(lanes) - lanes.kernels;
  return schedule.microbatches * seconds;
}

bool RunsBesideOwnPhase(const Program& program, const Read& read,
                        const Reshard& reshard) {
  const Tensor& tensor = program.tensors[read.tensor];
  if (!program.conventions || tensor.kind != TensorKind::kActivation)
    return false;
  const bool again = read.node != kNone && program.IsGradient(read.node) &&
                     tensor.producer != kNone &&
                     tensor.producer < program.forward_nodes;
  return (again || program.conventions->overlap_activations) &&
         reshard.cost.collectives > 0 &&
         absl::c_none_of(reshard.steps, [](const ReshardStep& step) {
           return step.kind == StepKind::kAllReduce ||
                  step.kind == StepKind::kAllToAll || step.gathered_dim == 0 ||
                  step.scattered_dim == 0;
         });
}

Ending Ending::Of(const PlanContext& context, const Output& output,
                  double local_bytes) {
  const Program& program = context.program;
  if (output.stays) return {};
  if (output.sent) {
    // Only an interleaved schedule has other work ready meanwhile.
    return {.send = context.stages.StepCost(StepKind::kPermute, local_bytes),
            .sends_beside = program.conventions && program.overlap &&
                            program.schedule.chunks > 1};
  }
  if (output.gradient_of == kNone) return {};
  const Tensor& parameter = program.tensors[output.gradient_of];
  if (parameter.kind != TensorKind::kWeight) return {};
  // It reads the gradient, and reads and writes the parameter and its state.
  const double elements =
      local_bytes / ByteSize(program.TypeOf(output.tensor).dtype);
  const double stored = ByteSize(program.types[parameter.type].dtype) +
                        parameter.state_bytes_per_element;
  double bytes = local_bytes + 2 * stored * elements;
  if (program.conventions) {
    bytes = (program.fused ? 1 : kUnfusedAdamPasses) * bytes +
            kGradientPasses * local_bytes;
  }
  ProcessGroup tied = context.stages;
  tied.processes = std::max(output.tied_stages, 1);
  const Cluster& cluster = context.pricing.cluster;
  const Overheads& overheads = cluster.overheads();
  return {
      tied.StepCost(StepKind::kAllReduce, local_bytes),
      overheads.update_seconds + bytes / (overheads.optimizer_share *
                                          cluster.memory_bytes_per_second())};
}

Lanes Ending::ToLanes(const Output& output) const {
  if (sends_beside) return {.beside = send.seconds()};
  if (output.sent) return {.sends = send.seconds()};
  return {.alone_once = send.seconds() + optimizer_seconds};
}

Lanes& operator+=(Lanes& sum, const Lanes& more) {
  sum.kernels += more.kernels;
  sum.beside += more.beside;
  sum.sends += more.sends;
  sum.beside_once += more.beside_once;
  sum.alone_once += more.alone_once;
  sum.launches += more.launches;
  return sum;
}

}  // namespace shardplan
