#include "core/program/timeline.h"

#include <algorithm>

#include "absl/algorithm/container.h"

namespace shardplan {
namespace {

// The outputs to reshard before the first node, then after each. Those that
// others wait for do not wait for the backward pass.
std::vector<Ids> OutputsByTurn(const Program& program) {
  std::vector<int> turn(program.tensors.size());
  std::vector<int> forward_turn(program.tensors.size());
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    if (program.nodes[node].role == Role::kReplay) continue;
    for (const Ids* named :
         {&program.nodes[node].inputs, &program.nodes[node].outputs}) {
      for (const int tensor : *named) {
        if (tensor == kNone) continue;
        turn[tensor] = node + 1;
        if (node < program.forward_nodes) forward_turn[tensor] = node + 1;
      }
    }
  }
  std::vector<Ids> outputs(program.nodes.size() + 1);
  for (int i = 0; i < std::ssize(program.outputs); ++i) {
    const Output& output = program.outputs[i];
    const bool awaited =
        output.gradient_of == kNone && (output.sent || output.gets_gradient);
    outputs[(awaited ? forward_turn : turn)[output.tensor]].push_back(i);
  }
  return outputs;
}

bool InOnePass(const Phase& a, const Phase& b) {
  return a.chunk == b.chunk && a.backward == b.backward;
}

}  // namespace

CopyReuse LongestReuse(const Program& program, int tensor) {
  const int producer = program.tensors[tensor].producer;
  if (producer == kNone) {
    const bool is_constant =
        (program.schedule.microbatches > 1 || program.HasFlatBuffers()) &&
        program.tensors[tensor].kind == TensorKind::kWeight;
    return is_constant ? CopyReuse::kAcrossMicrobatches : CopyReuse::kAlways;
  }
  const Node& node = program.nodes[producer];
  return node.replay != kNone && node.recompute == Recompute::kAlways
             ? CopyReuse::kWithinPass
             : CopyReuse::kAlways;
}

bool MovesAcrossChunks(const Program& program) {
  return program.HasFlatBuffers() && program.conventions.value().zero <= 1;
}

Timeline::Timeline(const Program& program)
    : phases_(1),
      reads_of_(program.tensors.size()),
      others_(program.schedule.OthersInFlight()) {
  const auto add = [&](int tensor, int node, int slot) {
    reads_of_[tensor].push_back(static_cast<int>(reads_.size()));
    reads_.push_back(
        {tensor, moments_, node, slot, moments_, {moments_, moments_}});
  };
  const auto tick = [&] {
    phases_.back().moments.last = moments_++;
    phase_at_.push_back(static_cast<int>(phases_.size()) - 1);
  };
  const std::vector<Ids> outputs = OutputsByTurn(program);
  for (int index = 0; index < std::ssize(outputs); ++index) {
    for (const int output : outputs[index]) {
      add(program.outputs[output].tensor, kNone, output);
      tick();
    }
    if (index == std::ssize(program.nodes)) break;
    const Node& node = program.nodes[index];
    if (index == program.forward_nodes ||
        (index > 0 && node.segment != program.nodes[index - 1].segment)) {
      phases_.push_back(
          {{moments_, moments_}, node.chunk, index >= program.forward_nodes});
    }
    const Signature& signature = program.OpOf(index).signature;
    for (int slot = 0; slot < std::ssize(node.inputs); ++slot) {
      if (node.inputs[slot] == kNone || signature.inputs[slot].shape_only)
        continue;
      add(node.inputs[slot], index, slot);
    }
    node_moments_.push_back(moments_);
    tick();
  }
  // Inputs take memory even if nothing happens.
  if (moments_ == 0) tick();
  backward_begin_ = program.forward_nodes < std::ssize(program.nodes)
                        ? node_moments_[program.forward_nodes]
                        : moments_;
  FindHolds(program);
}

void Timeline::FindHolds(const Program& program) {
  std::vector<int> pass_of;  // By phase.
  for (const Phase& phase : phases_) {
    if (passes_.empty() || !InOnePass(passes_.back(), phase)) {
      passes_.push_back(phase);
    }
    passes_.back().moments.last = phase.moments.last;
    pass_of.push_back(static_cast<int>(passes_.size()) - 1);
  }
  births_.reserve(program.tensors.size());
  for (const Tensor& tensor : program.tensors) {
    births_.push_back(tensor.persistent ? 0
                      : tensor.producer == kNone
                          ? passes_[tensor.received_by].moments.first
                          : MomentOf(tensor.producer));
  }
  for (Read& read : reads_) {
    const int phase = PhaseAt(read.moment);
    if (read.node == kNone) {
      read.until = program.outputs[read.slot].sent
                       ? passes_[pass_of[phase]].moments.last
                       : moments_ - 1;
    }
    // A weight depends on no data, so it can move early. Nothing but the
    // optimizer waits for its gradient, so that can arrive late.
    const TensorKind kind = program.tensors[read.tensor].kind;
    if (!program.overlap || kind == TensorKind::kActivation) continue;
    const int beside = kind == TensorKind::kWeight ? phase - 1 : phase + 1;
    if (beside < 0 || beside == std::ssize(phases_)) continue;
    if (MovesAcrossChunks(program)
            ? phases_[beside].backward != phases_[phase].backward
            : pass_of[beside] != pass_of[phase]) {
      continue;
    }
    read.beside = beside;
    read.flight = phases_[beside].moments;
  }
}

int Timeline::NodeAt(int moment) const {
  return static_cast<int>(absl::c_upper_bound(node_moments_, moment) -
                          node_moments_.begin()) -
         1;
}

int ViewMadeBy(const Program& program, const Read& read) {
  return read.node != kNone && program.OpOf(read.node).signature.is_view
             ? program.nodes[read.node].outputs[0]
             : kNone;
}

}  // namespace shardplan
