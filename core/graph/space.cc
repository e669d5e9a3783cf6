#include "core/graph/space.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/status_macros.h"
#include "core/graph/step_strategies.h"
#include "core/inference/enumerate.h"
#include "core/reshard/reshard_table.h"

namespace shardplan {
namespace {

// On meshes with more dims than this, the orders of a dim's cuts would multiply
// the options beyond reach, so unpinned cuts ascend.
constexpr int kMostDimsInAnyOrder = 3;
// The share of a plan's cost that all tie-breaks together may reach.
constexpr double kTieBreakShare = 1e-11;
// What one strategy takes, in the table entries of 8 bytes that the limit
// counts.
constexpr int kEntriesPerStrategy = sizeof(Strategy) / 8;

using PinKey = std::pair<DistAttr, int>;  // With the open mesh dims.

PinKey KeyOf(const Pin* pin) {
  if (pin == nullptr) return {DistAttr(), kNone};
  return {pin->dist_attr, pin->open_mesh_dims.bits()};
}

// A mesh dim of size 1 changes nothing, so only a pin brings it in.
MeshDimSet SearchedDims(const Program& program, const ProcessMesh& mesh) {
  MeshDimSet dims;
  for (int mesh_dim = 0; mesh_dim < mesh.rank(); ++mesh_dim) {
    if (mesh.size(mesh_dim) > 1) dims.insert(mesh_dim);
  }
  for (const Pin& pin : program.pins) dims |= MeshDimsOf(pin.dist_attr);
  return dims;
}

bool Ascends(Cuts cuts) {
  int previous = -1;
  for (const int mesh_dim : cuts) {
    if (std::exchange(previous, mesh_dim) > mesh_dim) return false;
  }
  return true;
}

Cuts WithCutAt(Cuts cuts, int position, int mesh_dim) {
  Cuts result;
  for (const int other : cuts) {
    if (result.size() == position) result.push_back(mesh_dim);
    result.push_back(other);
  }
  if (result.size() == position) result.push_back(mesh_dim);
  return result;
}

// Whether the forward kernel keeps a partial in an operand that its gradient
// reads. Then that is reduced anyway, and reading it reduced costs no more.
bool KeepsWhatGradientReads(const Kernel& forward, const Kernel& gradient,
                            const Strategy& strategy) {
  for (size_t i = 0; i < gradient.ties.size(); ++i) {
    const auto [kind, slot] = gradient.ties[i];
    const Operand& read = gradient.signature.inputs[i];
    if (kind != Kernel::Tie::Kind::kInput || !read.present || read.shape_only) {
      continue;
    }
    for (const Strategy::KeptPartial& kept : strategy.kept) {
      if (forward.signature.inputs[slot].linear_groups.contains(kept.group)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace

// Makes each distinct menu once.
class Space::MenuMaker {
 public:
  explicit MenuMaker(Space& space)
      : space_(space),
        job_(space.job_),
        program_(job_.program),
        mesh_dims_(SearchedDims(program_, job_.mesh)),
        any_order_(mesh_dims_.size() <= kMostDimsInAnyOrder),
        usual_kinds_(PinnedKinds(program_) | ReduceSet{Reduce::kSum}) {}

  absl::StatusOr<const Menu*> ForStored(int type, const Pin* pin) {
    const Menu*& menu = stored_[{type, KeyOf(pin)}];
    if (menu != nullptr) return menu;
    std::vector<DistAttr> options = {pin ? pin->dist_attr
                                         : program_.types[type].dist_attr};
    for (const int mesh_dim :
         pin ? pin->open_mesh_dims& mesh_dims_ : mesh_dims_) {
      RETURN_IF_ERROR(AddCutsAlong(mesh_dim, program_.types[type], options));
    }
    return menu = Storing(type, options);
  }

  const Menu* ForGradient(int type, int parameter) {
    const Menu& stored = space_.OfInput(parameter);
    const int stored_type = program_.tensors[parameter].type;
    if (type == stored_type) return &stored;
    std::vector<DistAttr> options;
    for (const int label : *stored.own.outputs[0]) {
      options.push_back(space_.placements_.all(stored_type)[label]);
    }
    return Storing(type, options);
  }

  absl::StatusOr<const Menu*> ForStep(int index) {
    const Step& step = program_.steps[index];
    const ReduceSet kinds = KindsToKeep(index);
    std::vector<PinKey> pins;
    for (const int output : step.outputs) {
      pins.push_back(KeyOf(program_.PinOf(output)));
    }
    const bool pinned = absl::c_any_of(
        pins, [](const PinKey& pin) { return pin.second != kNone; });
    const int gradient =
        step.gradient == kNone ? kNone : program_.steps[step.gradient].kernel;
    const Menu*& menu =
        steps_[{step.kernel, gradient, kinds.bits(), std::move(pins)}];
    if (menu == nullptr) {
      ASSIGN_OR_RETURN(menu, MakeForStep(index, kinds, pinned));
    }
    return menu;
  }

 private:
  // A Part that is being filled.
  struct Draft {
    const Kernel* kernel = nullptr;
    std::vector<Strategy> strategies;
    std::vector<std::vector<int>> labels;  // By input, then by output.
  };

  Labels Intern(std::vector<int> labels) {
    if (labels.empty()) return nullptr;
    return &*space_.labels_.insert(std::move(labels)).first;
  }

  absl::Status AddCutsAlong(int mesh_dim, const TensorSpec& type,
                            std::vector<DistAttr>& options) {
    const size_t without = options.size();
    for (size_t i = 0; i < without; ++i) {
      for (int dim = 0; dim < type.rank(); ++dim) {
        if (type.shape[dim] == 1) continue;
        const Cuts cuts = options[i].cuts[dim];
        for (int at = cuts.size(); at >= (any_order_ ? 0 : cuts.size()); --at) {
          options.push_back(options[i]);
          options.back().cuts[dim] = WithCutAt(cuts, at, mesh_dim);
          space_.entries_.Add(kEntriesPerStrategy + 2 * type.rank());
        }
      }
      RETURN_IF_ERROR(space_.entries_.Check());
    }
    return absl::OkStatus();
  }

  const Menu* Storing(int type, const std::vector<DistAttr>& options) {
    std::vector<int> labels;
    labels.reserve(options.size());
    for (const DistAttr& option : options) {
      labels.push_back(space_.placements_.Label(type, option));
    }
    return &space_.menus_.emplace_back(
        Menu{.seconds = std::vector<double>(options.size()),
             .own = {.outputs = {Intern(std::move(labels))}}});
  }

  // Making a partial of another kind only to keep it would gain nothing.
  ReduceSet KindsToKeep(int index) {
    ReduceSet kinds = usual_kinds_;
    const Ids& inputs = program_.steps[index].inputs;
    const Signature& signature = program_.KernelOf(index).signature;
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (inputs[slot] == kNone ||
          signature.inputs[slot].linear_groups.empty()) {
        continue;
      }
      const Tensor& tensor = program_.tensors[inputs[slot]];
      if (tensor.producer == kNone) continue;
      const Labels labels = space_.PartOf(tensor.producer).outputs[tensor.slot];
      const auto [entry, is_new] = kinds_.try_emplace({labels, tensor.type});
      for (size_t i = 0; is_new && i < labels->size(); ++i) {
        entry->second |=
            KindsOf(space_.placements_.all(tensor.type)[(*labels)[i]]);
      }
      kinds |= entry->second;
    }
    return kinds;
  }

  // Returns the kernel's seconds.
  double Add(const Strategy& strategy, const Answer& answer, Draft& draft) {
    const Kernel& kernel = *draft.kernel;
    draft.strategies.push_back(strategy);
    draft.labels.resize(answer.inputs.size() + answer.outputs.size());
    auto column = draft.labels.begin();
    for (const auto& [types, placed] :
         {std::pair(&kernel.input_types, &answer.inputs),
          std::pair(&kernel.output_types, &answer.outputs)}) {
      for (size_t slot = 0; slot < types->size(); ++slot, ++column) {
        if ((*types)[slot] == kNone) continue;
        column->push_back(space_.placements_.Label((*types)[slot],
                                                   (*placed)[slot].dist_attr));
      }
    }
    space_.entries_.Add(kEntriesPerStrategy + std::ssize(strategy.cuts));
    return KernelCost(kernel.signature, strategy, job_.mesh,
                      job_.pricing.cluster)
        .seconds();
  }

  Menu::Part Finish(Draft draft) {
    Menu::Part part = {.strategies = std::move(draft.strategies)};
    for (size_t i = 0; i < draft.labels.size(); ++i) {
      (i < draft.kernel->inputs.size() ? part.inputs : part.outputs)
          .push_back(Intern(std::move(draft.labels[i])));
    }
    return part;
  }

  Answer PlaceOn(const Draft& draft, const Strategy& strategy) {
    const Kernel& kernel = *draft.kernel;
    space_.entries_.Add(2 * std::ssize(kernel.inputs) +
                        2 * std::ssize(kernel.output_types));
    return Place(kernel.signature, strategy, kernel.inputs);
  }

  absl::StatusOr<const Menu*> MakeForStep(int index, ReduceSet kinds,
                                          bool pinned) {
    Menu menu;
    Draft own = {&program_.KernelOf(index)};
    Draft gradient;
    std::optional<GradientTie> tie;
    if (program_.steps[index].gradient != kNone) {
      gradient.kernel = &program_.KernelOf(program_.steps[index].gradient);
      tie.emplace(*gradient.kernel, job_.mesh);
    }
    const auto offer = [&](const Strategy& strategy) {
      const Answer answer = PlaceOn(own, strategy);
      if (!MeetsPins(program_, index, answer)) return;
      if (!tie) return menu.seconds.push_back(Add(strategy, answer, own));
      if (!pinned &&
          KeepsWhatGradientReads(*own.kernel, *gradient.kernel, strategy)) {
        return;
      }
      const Strategy tied = tie->Follow(answer);
      const int summable = (tie->SummableDims(tied) & mesh_dims_).bits();
      for (int summed = 0; summed <= summable; ++summed) {
        if ((summed & ~summable) != 0) continue;
        const Strategy variant =
            GradientTie::WithSumsKept(tied, MeshDimSet::FromBits(summed));
        const double forward_seconds = Add(strategy, answer, own);
        menu.seconds.push_back(forward_seconds + Add(variant,
                                                     PlaceOn(gradient, variant),
                                                     gradient));
      }
    };

    StrategyOptions options = {.mesh_dims = mesh_dims_, .kept_kinds = kinds};
    if (!any_order_ && !pinned) {
      options.explore = [](const Strategy& strategy, FactorId, MeshDimSet) {
        return absl::c_all_of(strategy.cuts, Ascends);
      };
    }
    absl::Status status;
    ForEachStrategy(own.kernel->signature, job_.mesh, options,
                    [&](const Strategy& strategy) {
                      offer(strategy);
                      status = space_.entries_.Check();
                      return status.ok();
                    });
    RETURN_IF_ERROR(status);
    if (menu.seconds.empty()) return UnmetPins(job_, index);
    menu.own = Finish(std::move(own));
    menu.gradient = Finish(std::move(gradient));
    return &space_.menus_.emplace_back(std::move(menu));
  }

  Space& space_;
  const PlanningJob& job_;
  const Program& program_;
  const MeshDimSet mesh_dims_;
  const bool any_order_;
  const ReduceSet usual_kinds_;
  absl::flat_hash_map<std::pair<int, PinKey>, const Menu*> stored_;
  // By kernel, gradient kernel, kinds to keep and the results' pins.
  absl::flat_hash_map<std::tuple<int, int, uint8_t, std::vector<PinKey>>,
                      const Menu*>
      steps_;
  absl::flat_hash_map<std::pair<Labels, int>, ReduceSet> kinds_;
};

absl::Status Space::Build() {
  const Program& program = job_.program;
  MenuMaker maker(*this);
  for (int input = 0; input < program.input_count; ++input) {
    ASSIGN_OR_RETURN(
        input_menus_.emplace_back(),
        maker.ForStored(program.tensors[input].type, program.PinOf(input)));
  }
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    const Menu* menu = nullptr;
    if (program.IsTied(step)) {
      menu = step_menus_[program.steps[step].backward_of];
    } else {
      ASSIGN_OR_RETURN(menu, maker.ForStep(step));
    }
    step_menus_.push_back(menu);
  }
  for (const Result& result : program.results) {
    const int type = program.tensors[result.tensor].type;
    if (result.gradient_of != kNone) {
      result_menus_.push_back(maker.ForGradient(type, result.gradient_of));
      continue;
    }
    const Pin pin = {.dist_attr = result.pin.value_or(DistAttr())};
    ASSIGN_OR_RETURN(result_menus_.emplace_back(),
                     maker.ForStored(type, result.pin ? &pin : nullptr));
  }
  return PriceReshards();
}

absl::Status Space::PriceReshards() {
  const Program& program = job_.program;
  const std::vector<Read>& reads = job_.timeline.reads();
  double least_seconds = 0;
  for (int step = 0; step < std::ssize(program.steps); ++step) {
    if (program.IsTied(step)) continue;
    least_seconds += *absl::c_min_element(OfStep(step).seconds);
  }
  tie_break_ = std::max(
      kTieBreakShare * least_seconds / static_cast<double>(1 + reads.size()),
      1e-150);

  std::vector<bool> is_read(program.types.size());
  for (const Read& read : reads)
    is_read[program.tensors[read.tensor].type] = true;
  for (int type = 0; type < std::ssize(is_read); ++type) {
    const int64_t count = is_read[type] ? std::ssize(placements_.all(type)) : 0;
    entries_.Add(2 * count * count);
    RETURN_IF_ERROR(entries_.Check());
  }
  seconds_.resize(program.types.size());
  for (int type = 0; type < std::ssize(is_read); ++type) {
    if (!is_read[type]) continue;
    const std::vector<DistAttr>& all = placements_.all(type);
    const TensorSpec& spec = program.types[type];
    ASSIGN_OR_RETURN(
        const ReshardTable table,
        ReshardTable::Create(job_.mesh, job_.pricing.cluster, spec.shape,
                             spec.dtype, all, all, job_.pricing.stop));
    std::vector<double> entries;
    entries.reserve(all.size() * all.size());
    for (size_t from = 0; from < all.size(); ++from) {
      for (size_t to = 0; to < all.size(); ++to) {
        entries.push_back(from == to ? 0
                                     : table.seconds(from, to) + tie_break_);
      }
    }
    seconds_[type].emplace(all.size(), all.size(), std::move(entries));
  }
  return absl::OkStatus();
}

}  // namespace shardplan
