#include "tests/graph/exhaustive.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/graph/ledger.h"
#include "core/inference/enumerate.h"
#include "core/inference/price.h"
#include "core/rules/registry.h"

namespace shardplan {
namespace {

// One way to decide a step with its gradient, an input or an output.
struct Option {
  double seconds = 0;
  bool in_space = true;
  std::vector<std::pair<int, int>> produced;  // Tensors and their labels.
  std::vector<std::pair<int, int>> read;      // Reads and their labels.
};

class Exhaustion {
 public:
  Exhaustion(const Program& program, const ProcessMesh& mesh,
             const Cluster& cluster)
      : program_(program),
        mesh_(mesh),
        cluster_(cluster),
        timeline_(program),
        placements_(program, mesh),
        layout_{std::vector<int>(program.tensors.size()),
                std::vector<int>(timeline_.reads().size()),
                std::vector<Holding>(program.tensors.size())} {}

  std::optional<Optima> Run(double most_plans) {
    for (int input = 0; input < program_.input_count; ++input) AddInput(input);
    for (int step = 0; step < std::ssize(program_.steps); ++step) {
      if (!program_.IsTied(step)) AddStep(step);
    }
    for (int i = 0; i < std::ssize(program_.results); ++i) {
      if (program_.results[i].gradient_of == kNone) AddOutput(i);
    }
    double plans = 1;
    for (const auto& options : decisions_) {
      plans *= static_cast<double>(options.size());
    }
    for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
      // In some plans its copies can be held in three ways.
      if (timeline_.ReadsOf(tensor).size() > 1) plans *= 1.5;
    }
    if (plans > most_plans) return std::nullopt;
    Decide(0, 0, true);

    Optima optima = {.least_seconds = least_seconds_};
    for (const auto& [peak, seconds] : seconds_by_peak_) {
      if (optima.frontier.empty() ||
          seconds < optima.frontier.back().seconds * (1 - 1e-9)) {
        optima.frontier.push_back({peak, seconds});
      }
    }
    return optima;
  }

 private:
  int LabelOf(int tensor, const DistAttr& dist_attr) {
    return placements_.Label(program_.tensors[tensor].type, dist_attr);
  }

  void NoteRead(int step, int slot, const DistAttr& dist_attr, Option& option) {
    for (int i = 0; i < std::ssize(timeline_.reads()); ++i) {
      const Read& read = timeline_.reads()[i];
      if (read.step != step || read.slot != slot) continue;
      option.read.emplace_back(i, LabelOf(read.tensor, dist_attr));
    }
  }

  std::vector<Strategy> Strategies(const Signature& signature,
                                   ReduceSet kinds) const {
    std::vector<Strategy> all;
    ForEachStrategy(signature, mesh_, {.kept_kinds = kinds},
                    [&](const Strategy& strategy) {
                      all.push_back(strategy);
                      return true;
                    });
    return all;
  }

  // Those that a pointwise op can give it.
  std::vector<DistAttr> WholePlacements(int tensor) const {
    const TensorSpecs inputs = {program_.TypeOf(tensor)};
    const Signature signature =
        *ApplyRule(*BuiltinRules().Find("abs"), inputs, {}, {});
    std::vector<DistAttr> all;
    for (const Strategy& strategy : Strategies(signature, {})) {
      all.push_back(Place(signature, strategy, inputs).inputs[0].dist_attr);
    }
    return all;
  }

  void AddInput(int input) {
    std::vector<Option>& options = decisions_.emplace_back();
    const Pin* const pin = program_.PinOf(input);
    for (DistAttr dist_attr : WholePlacements(input)) {
      if (pin != nullptr) {
        if (!(MeshDimsOf(dist_attr) & pin->dist_attr.partials.mesh_dims())
                 .empty()) {
          continue;
        }
        dist_attr.partials = pin->dist_attr.partials;
        if (!pin->Admits(dist_attr)) continue;
      }
      Option& option = options.emplace_back();
      option.produced.emplace_back(input, LabelOf(input, dist_attr));
      for (int i = 0; i < std::ssize(program_.results); ++i) {
        if (program_.results[i].gradient_of != input) continue;
        NoteRead(kNone, i, dist_attr, option);
      }
    }
  }

  void AddOutput(int index) {
    const Result& result = program_.results[index];
    std::vector<Option>& options = decisions_.emplace_back();
    for (const DistAttr& dist_attr : result.pin
                                         ? std::vector{*result.pin}
                                         : WholePlacements(result.tensor)) {
      NoteRead(kNone, index, dist_attr, options.emplace_back());
    }
  }

  Answer NoteStep(int index, const Strategy& strategy, Option& option) {
    const Kernel& kernel = program_.KernelOf(index);
    Answer answer = Place(kernel.signature, strategy, kernel.inputs);
    option.seconds +=
        KernelCost(kernel.signature, strategy, mesh_, cluster_).seconds();
    for (int slot = 0; slot < std::ssize(answer.inputs); ++slot) {
      NoteRead(index, slot, answer.inputs[slot].dist_attr, option);
    }
    for (int slot = 0; slot < std::ssize(answer.outputs); ++slot) {
      const int tensor = program_.steps[index].outputs[slot];
      if (tensor == kNone) continue;
      option.produced.emplace_back(
          tensor, LabelOf(tensor, answer.outputs[slot].dist_attr));
    }
    return answer;
  }

  void AddStep(int index) {
    std::vector<Option>& options = decisions_.emplace_back();
    const Step& step = program_.steps[index];
    for (const Strategy& strategy :
         Strategies(program_.KernelOf(index).signature, {Reduce::kSum})) {
      Option option;
      const Answer answer = NoteStep(index, strategy, option);
      bool pinned = false;
      bool admitted = true;
      for (size_t slot = 0; slot < step.outputs.size(); ++slot) {
        const Pin* const pin = program_.PinOf(step.outputs[slot]);
        pinned |= pin != nullptr;
        admitted &=
            pin == nullptr || pin->Admits(answer.outputs[slot].dist_attr);
      }
      if (!admitted) continue;
      if (step.gradient == kNone) {
        options.push_back(option);
      } else {
        AddTied(step.gradient, answer, pinned, option, options);
      }
    }
  }

  void AddTied(int index, const Answer& forward, bool pinned,
               const Option& forward_option, std::vector<Option>& options) {
    const Kernel& kernel = program_.KernelOf(index);
    for (const Strategy& strategy :
         Strategies(kernel.signature, {Reduce::kSum})) {
      Option option = forward_option;
      const Answer answer = NoteStep(index, strategy, option);
      bool tied = true;
      for (size_t i = 0; i < kernel.ties.size(); ++i) {
        if (answer.inputs[i].absent) continue;
        const auto [kind, slot] = kernel.ties[i];
        const bool is_input = kind == Kernel::Tie::Kind::kInput;
        const DistAttr& used =
            (is_input ? forward.inputs : forward.outputs)[slot].dist_attr;
        tied &= answer.inputs[i].dist_attr.cuts == used.cuts;
        option.in_space &= pinned || !is_input || used.partials.empty() ||
                           kernel.signature.inputs[i].shape_only;
      }
      if (tied) options.push_back(option);
    }
  }

  void Decide(size_t next, double seconds, bool in_space) {
    if (next == decisions_.size()) return Hold(0, seconds, in_space);
    for (const Option& option : decisions_[next]) {
      for (const auto& [id, label] : option.produced) {
        layout_.produced[id] = label;
      }
      for (const auto& [id, label] : option.read) layout_.read[id] = label;
      Decide(next + 1, seconds + option.seconds, in_space && option.in_space);
    }
  }

  bool HasSharedCopy(int tensor) const {
    const Ids& reads = timeline_.ReadsOf(tensor);
    for (size_t i = 0; i < reads.size(); ++i) {
      const int label = layout_.read[reads[i]];
      for (size_t j = 0; j < i && label != layout_.produced[tensor]; ++j) {
        if (layout_.read[reads[j]] == label) return true;
      }
    }
    return false;
  }

  void Hold(int tensor, double seconds, bool in_space) {
    const auto count = static_cast<int>(program_.tensors.size());
    while (tensor < count && !HasSharedCopy(tensor)) ++tensor;
    if (tensor == count) return Judge(seconds, in_space);
    for (const Holding holding :
         {Holding::kPerStep, Holding::kPerPass, Holding::kThroughout}) {
      layout_.holdings[tensor] = holding;
      Hold(tensor + 1, seconds, in_space);
    }
  }

  double ReshardSeconds(int type, int from, int to) {
    const auto [entry, is_new] = reshards_.try_emplace({type, from, to});
    if (is_new) {
      TensorSpec tensor = program_.types[type];
      tensor.dist_attr = placements_.all(type)[from];
      entry->second =
          PlanReshard(mesh_, cluster_, tensor, placements_.all(type)[to])
              ->cost.seconds();
    }
    return entry->second;
  }

  void Judge(double seconds, bool in_space) {
    const Ledger ledger = Tally(program_, timeline_, placements_, layout_);
    for (size_t i = 0; i < ledger.accesses.size(); ++i) {
      if (ledger.accesses[i] != Access::kResharded) continue;
      const int tensor = timeline_.reads()[i].tensor;
      seconds += ReshardSeconds(program_.tensors[tensor].type,
                                layout_.produced[tensor], layout_.read[i]);
    }
    least_seconds_ = std::min(least_seconds_, seconds);
    if (!in_space) return;
    double& least =
        seconds_by_peak_
            .try_emplace(std::llround(*absl::c_max_element(ledger.bytes)),
                         seconds)
            .first->second;
    least = std::min(least, seconds);
  }

  const Program& program_;
  const ProcessMesh& mesh_;
  const Cluster& cluster_;
  Timeline timeline_;
  Placements placements_;
  Layout layout_;
  std::vector<std::vector<Option>> decisions_;
  absl::flat_hash_map<std::tuple<int, int, int>, double> reshards_;
  std::map<int64_t, double> seconds_by_peak_;
  double least_seconds_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::optional<Optima> SearchExhaustively(const Program& program,
                                         const ProcessMesh& mesh,
                                         const Cluster& cluster,
                                         double most_plans) {
  return Exhaustion(program, mesh, cluster).Run(most_plans);
}

}  // namespace shardplan
