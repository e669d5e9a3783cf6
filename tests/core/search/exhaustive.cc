#include "tests/core/search/exhaustive.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/inference/enumerate.h"
#include "core/inference/price.h"
#include "core/plan/ledger.h"
#include "core/plan/timing.h"
#include "core/rules/registry.h"

namespace shardplan {
namespace {

// One way to decide a node with its gradient, an input or an output.
struct Option {
  struct Kernel {
    int node;
    double seconds;
    double scratch_bytes;
  };
  std::vector<Kernel> kernels;
  bool in_space = true;
  std::vector<std::pair<int, int>> produced;  // Tensors and their labels.
  std::vector<std::pair<int, int>> read;      // Reads and their labels.
};

class Exhaustion {
 public:
  explicit Exhaustion(const PlanContext& context)
      : context_(context),
        program_(context.program),
        mesh_(context.mesh),
        cluster_(context.pricing.cluster),
        timeline_(context.timeline),
        placements_(program_, mesh_),
        labeling_{std::vector<int>(program_.tensors.size()),
                  std::vector<int>(timeline_.reads().size()),
                  std::vector(program_.tensors.size(), CopyReuse::kNever),
                  std::vector<bool>(program_.forward_nodes),
                  std::vector<double>(program_.nodes.size())},
        seconds_(program_.nodes.size()) {}

  std::optional<Optima> Run(double most_plans) {
    for (int input = 0; input < program_.input_count; ++input) AddInput(input);
    for (int node = 0; node < std::ssize(program_.nodes); ++node) {
      const Role role = program_.nodes[node].role;
      if (role != Role::kGradient && role != Role::kReplay &&
          role != Role::kGiven) {
        AddNode(node);
      }
    }
    for (int i = 0; i < std::ssize(program_.outputs); ++i) {
      if (program_.outputs[i].gradient_of == kNone) AddOutput(i);
    }
    double plans = 1;
    for (const auto& options : decisions_) {
      plans *= static_cast<double>(options.size());
    }
    for (int tensor = 0; tensor < std::ssize(program_.tensors); ++tensor) {
      // In some plans its copies can be held in three ways.
      if (timeline_.ReadsOf(tensor).size() > 1) plans *= 1.5;
    }
    for (int node = 0; node < program_.forward_nodes; ++node) {
      if (MayReplay(node)) plans *= 2;
    }
    if (plans > most_plans) return std::nullopt;
    Decide(0, true);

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

  void NoteRead(int node, int slot, const DistAttr& dist_attr, Option& option) {
    for (int i = 0; i < std::ssize(timeline_.reads()); ++i) {
      const Read& read = timeline_.reads()[i];
      if (read.node != node || read.slot != slot) continue;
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
      for (int i = 0; i < std::ssize(program_.outputs); ++i) {
        if (program_.outputs[i].gradient_of != input) continue;
        NoteRead(kNone, i, dist_attr, option);
      }
    }
  }

  void AddOutput(int index) {
    const Output& result = program_.outputs[index];
    std::vector<Option>& options = decisions_.emplace_back();
    for (const DistAttr& dist_attr : result.pin
                                         ? std::vector{*result.pin}
                                         : WholePlacements(result.tensor)) {
      Option option;
      NoteRead(kNone, index, dist_attr, option);
      const auto given = absl::c_find_if(program_.nodes, [&](const Node& node) {
        return node.given_for == index;
      });
      if (given == program_.nodes.end()) {
        options.push_back(option);
        continue;
      }
      const auto node = static_cast<int>(given - program_.nodes.begin());
      for (const Strategy& strategy :
           Strategies(program_.OpOf(node).signature, {})) {
        Option both = option;
        if (NoteNode(node, strategy, both).outputs[0].dist_attr.cuts ==
            dist_attr.cuts) {
          options.push_back(both);
        }
      }
    }
  }

  Answer NoteNode(int index, const Strategy& strategy, Option& option) {
    const TypedOp& op = program_.OpOf(index);
    Answer answer = Place(op.signature, strategy, op.inputs);
    option.kernels.push_back(
        {index,
         KernelCost(op.signature, strategy.cuts, mesh_, cluster_).seconds(),
         ScratchBytes(op.signature, strategy.cuts, mesh_)});
    for (int slot = 0; slot < std::ssize(answer.inputs); ++slot) {
      NoteRead(index, slot, answer.inputs[slot].dist_attr, option);
    }
    for (int slot = 0; slot < std::ssize(answer.outputs); ++slot) {
      const int tensor = program_.nodes[index].outputs[slot];
      if (tensor == kNone) continue;
      option.produced.emplace_back(
          tensor, LabelOf(tensor, answer.outputs[slot].dist_attr));
    }
    return answer;
  }

  void AddNode(int index) {
    std::vector<Option>& options = decisions_.emplace_back();
    const Node& node = program_.nodes[index];
    for (const Strategy& strategy :
         Strategies(program_.OpOf(index).signature, {Reduce::kSum})) {
      Option option;
      const Answer answer = NoteNode(index, strategy, option);
      if (node.replay != kNone) NoteNode(node.replay, strategy, option);
      bool pinned = false;
      bool admitted = true;
      for (size_t slot = 0; slot < node.outputs.size(); ++slot) {
        const Pin* const pin = program_.PinOf(node.outputs[slot]);
        pinned |= pin != nullptr;
        admitted &=
            pin == nullptr || pin->Admits(answer.outputs[slot].dist_attr);
      }
      if (!admitted) continue;
      if (node.gradient == kNone) {
        options.push_back(option);
      } else {
        AddTied(node.gradient, answer, pinned, option, options);
      }
    }
  }

  void AddTied(int index, const Answer& forward, bool pinned,
               const Option& forward_option, std::vector<Option>& options) {
    const TypedOp& op = program_.OpOf(index);
    for (const Strategy& strategy : Strategies(op.signature, {Reduce::kSum})) {
      Option option = forward_option;
      const Answer answer = NoteNode(index, strategy, option);
      bool tied = true;
      for (size_t i = 0; i < op.input_ties.size(); ++i) {
        if (answer.inputs[i].absent) continue;
        const auto [kind, slot] = op.input_ties[i];
        const bool is_input = kind == Tie::Kind::kInput;
        const DistAttr& used =
            (is_input ? forward.inputs : forward.outputs)[slot].dist_attr;
        tied &= answer.inputs[i].dist_attr.cuts == used.cuts;
        option.in_space &= pinned || !is_input || used.partials.empty() ||
                           op.signature.inputs[i].shape_only;
      }
      if (tied) options.push_back(option);
    }
  }

  void Decide(size_t next, bool in_space) {
    if (next == decisions_.size()) return Hold(0, in_space);
    for (const Option& option : decisions_[next]) {
      for (const auto& [id, label] : option.produced) {
        labeling_.produced[id] = label;
      }
      for (const auto& [id, label] : option.read) labeling_.read[id] = label;
      for (const auto& [node, seconds, scratch_bytes] : option.kernels) {
        seconds_[node] = seconds;
        labeling_.scratch[node] = scratch_bytes;
      }
      Decide(next + 1, in_space && option.in_space);
    }
  }

  bool HasSharedCopy(int tensor) const {
    const Ids& reads = timeline_.ReadsOf(tensor);
    for (size_t i = 0; i < reads.size(); ++i) {
      const int label = labeling_.read[reads[i]];
      // The next microbatch may share it.
      if (label != labeling_.produced[tensor] &&
          LongestReuse(program_, tensor) == CopyReuse::kAcrossMicrobatches) {
        return true;
      }
      for (size_t j = 0; j < i && label != labeling_.produced[tensor]; ++j) {
        if (labeling_.read[reads[j]] == label) return true;
      }
    }
    return false;
  }

  void Hold(int tensor, bool in_space) {
    const auto count = static_cast<int>(program_.tensors.size());
    while (tensor < count && !HasSharedCopy(tensor)) ++tensor;
    if (tensor == count) return Replay(0, in_space);
    for (const CopyReuse reuse :
         {CopyReuse::kAcrossMicrobatches, CopyReuse::kAlways,
          CopyReuse::kWithinPass, CopyReuse::kNever}) {
      if (reuse < LongestReuse(program_, tensor)) continue;
      labeling_.reuses[tensor] = reuse;
      Hold(tensor + 1, in_space);
    }
  }

  bool MayReplay(int node) const {
    return program_.nodes[node].replay != kNone && !program_.MustReplay(node);
  }

  void Replay(int node, bool in_space) {
    while (node < program_.forward_nodes && !MayReplay(node)) ++node;
    if (node == program_.forward_nodes) return Judge(in_space);
    for (const bool replayed : {true, false}) {
      labeling_.replayed[node] = replayed;
      Replay(node + 1, in_space);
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

  void Judge(bool in_space) {
    const std::vector<bool> chosen = labeling_.replayed;
    SettleReplays(program_, timeline_, labeling_);
    const Ledger ledger = Tally(program_, timeline_, placements_, labeling_);
    TimeSheet sheet(timeline_);
    for (int node = 0; node < std::ssize(seconds_); ++node) {
      if (labeling_.Runs(program_.nodes[node]))
        sheet.OfNode(node) += seconds_[node];
    }
    labeling_.replayed = chosen;
    for (size_t i = 0; i < ledger.accesses.size(); ++i) {
      const Read& read = timeline_.reads()[i];
      const int type = program_.tensors[read.tensor].type;
      if (read.node == kNone) {
        const Output& output = program_.outputs[read.slot];
        sheet.At(read.moment) +=
            Ending::Of(context_, output,
                       placements_.bytes(type)[labeling_.read[i]])
                .ToLanes(output);
      }
      if (ledger.accesses[i] != Access::kResharded) continue;
      sheet.OfReshard(read, labeling_.Once(program_, read.tensor)) +=
          ReshardSeconds(type, labeling_.produced[read.tensor],
                         labeling_.read[i]);
    }
    const Schedule& schedule = program_.schedule;
    const double seconds =
        schedule.Length() * sheet.Total(schedule).Amortized(schedule);
    least_seconds_ = std::min(least_seconds_, seconds);
    if (!in_space) return;
    double& least =
        seconds_by_peak_
            .try_emplace(std::llround(*absl::c_max_element(ledger.bytes)),
                         seconds)
            .first->second;
    least = std::min(least, seconds);
  }

  const PlanContext& context_;
  const Program& program_;
  const ProcessMesh& mesh_;
  const Cluster& cluster_;
  const Timeline& timeline_;
  Placements placements_;
  Labeling labeling_;
  std::vector<double> seconds_;  // By node.
  std::vector<std::vector<Option>> decisions_;
  absl::flat_hash_map<std::tuple<int, int, int>, double> reshards_;
  std::map<int64_t, double> seconds_by_peak_;
  double least_seconds_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::optional<Optima> SearchExhaustively(const PlanContext& context,
                                         double most_plans) {
  return Exhaustion(context).Run(most_plans);
}

std::optional<Optima> SearchExhaustively(const Model& model,
                                         double most_plans) {
  const ProcessMesh mesh = model.Mesh();
  const Pricing pricing = {Cluster::Create(mesh, model.cluster).value()};
  const Program program = model.Check();
  WorkMeter meter("graph", kMaxGraphWork, pricing.stop);
  return SearchExhaustively(
      {mesh, pricing, program, Timeline(program), false, meter, pricing.stop},
      most_plans);
}

}  // namespace shardplan
