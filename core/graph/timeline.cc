#include "core/graph/timeline.h"

#include <algorithm>

namespace shardplan {
namespace {

// The results to reshard before the first step, then after each.
std::vector<Ids> ResultsByTurn(const Program& program) {
  std::vector<int> turn(program.tensors.size());
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    for (const Ids* named :
         {&program.steps[step].inputs, &program.steps[step].outputs}) {
      for (const int tensor : *named) {
        if (tensor != kNone) turn[tensor] = step + 1;
      }
    }
  }
  std::vector<Ids> results(program.steps.size() + 1);
  for (int i = 0; i < std::ssize(program.results); ++i) {
    results[turn[program.results[i].tensor]].push_back(i);
  }
  return results;
}

}  // namespace

Timeline::Timeline(const Program& program) : reads_of_(program.tensors.size()) {
  const auto add = [&](int tensor, int step, int slot) {
    reads_of_[tensor].push_back(static_cast<int>(reads_.size()));
    reads_.push_back({tensor, moments_, step, slot});
  };
  const std::vector<Ids> results = ResultsByTurn(program);
  for (int step = 0; step < std::ssize(results); ++step) {
    for (const int result : results[step]) {
      add(program.results[result].tensor, kNone, result);
      ++moments_;
    }
    if (step == std::ssize(program.steps)) break;
    const Ids& inputs = program.steps[step].inputs;
    const Signature& signature = program.KernelOf(step).signature;
    for (int slot = 0; slot < std::ssize(inputs); ++slot) {
      if (inputs[slot] == kNone || signature.inputs[slot].shape_only) continue;
      add(inputs[slot], step, slot);
    }
    step_moments_.push_back(moments_++);
  }
  // Inputs take memory even if nothing happens.
  moments_ = std::max(moments_, 1);
  backward_begin_ = program.forward_steps < std::ssize(program.steps)
                        ? step_moments_[program.forward_steps]
                        : moments_;
}

int ViewMadeBy(const Program& program, const Read& read) {
  return read.step != kNone && program.KernelOf(read.step).signature.is_view
             ? program.steps[read.step].outputs[0]
             : kNone;
}

}  // namespace shardplan
