#include "core/search/menus.h"

#include <algorithm>
#include <optional>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"
#include "core/inference/enumerate.h"
#include "core/plan/node_strategies.h"
#include "core/search/autograd.h"

namespace shardplan {
namespace {

// What one strategy takes, in the table entries of 8 bytes that the limit
// counts.
constexpr int kEntriesPerStrategy = sizeof(Strategy) / 8;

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
bool KeepsWhatGradientReads(const TypedOp& forward, const TypedOp& gradient,
                            const Strategy& strategy) {
  for (size_t i = 0; i < gradient.input_ties.size(); ++i) {
    const auto [kind, slot] = gradient.input_ties[i];
    const Operand& read = gradient.signature.inputs[i];
    if (kind != Tie::Kind::kInput || !read.present || read.shape_only) {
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

Menus::Menus(const PlanContext& context, WorkMeter& entries)
    : context_(context),
      program_(context.program),
      entries_(entries),
      orders_(program_, context.mesh),
      mesh_dims_(orders_.mesh_dims()),
      usual_kinds_(PinnedKinds(program_) | ReduceSet{Reduce::kSum}),
      placements_(program_, context.mesh) {}

Menus::PinKey Menus::KeyOf(const Pin* pin) {
  if (pin == nullptr) return {DistAttr(), kNone};
  return {pin->dist_attr, pin->open_mesh_dims.bits()};
}

int Menus::LabelOf(int type, const DistAttr& dist_attr) {
  const int64_t known = std::ssize(placements_.all(type));
  const int label = placements_.Label(type, dist_attr);
  // A row and a column, in both layouts.
  if (label == known) entries_.Add(4 * known + kEntriesPerStrategy);
  return label;
}

Labels Menus::Intern(std::vector<int> labels) {
  if (labels.empty()) return nullptr;
  return &*labels_.insert(std::move(labels)).first;
}

absl::Status Menus::AddCutsAlong(int mesh_dim, int type,
                                 std::vector<int>& labels) {
  const Shape& shape = program_.types[type].shape;
  const size_t without = labels.size();
  for (size_t i = 0; i < without; ++i) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      // Cutting a dim of size 1 gains nothing over cutting a longer one.
      if (shape[dim] == 1 && (dim > 0 || ElementCount(shape) != 1)) continue;
      DistAttr option = placements_.all(type)[labels[i]];
      const Cuts cuts = option.cuts[dim];
      for (int at = cuts.size(); at >= 0; --at) {
        option.cuts[dim] = WithCutAt(cuts, at, mesh_dim);
        if (!orders_.Allows(option.cuts[dim])) continue;
        labels.push_back(LabelOf(type, option));
        entries_.Add(2);
      }
    }
    RETURN_IF_ERROR(entries_.Check());
  }
  return absl::OkStatus();
}

absl::StatusOr<const Menu*> Menus::ForStored(int type, const Pin* pin) {
  const Menu*& menu = stored_[{type, KeyOf(pin)}];
  if (menu != nullptr) return menu;
  std::vector<int> labels = {
      LabelOf(type, pin ? pin->dist_attr : program_.types[type].dist_attr)};
  for (const int mesh_dim :
       pin ? pin->open_mesh_dims& mesh_dims_ : mesh_dims_) {
    RETURN_IF_ERROR(AddCutsAlong(mesh_dim, type, labels));
  }
  const Shape& shape = program_.types[type].shape;
  const auto is_barred = [&](int label) {
    const DistAttr& option = placements_.all(type)[label];
    return (context_.dtensor_compatible &&
            ForDTensor(context_.mesh, shape, option) != option) ||
           (context_.autograd_compatible &&
            !AutogradStores(context_.mesh, shape, option));
  };
  // The first is the pin itself.
  labels.erase(std::remove_if(labels.begin() + 1, labels.end(), is_barred),
               labels.end());
  Menu& made = menus_.emplace_back();
  made.own.seconds.resize(labels.size());
  made.own.outputs = {Intern(std::move(labels))};
  return menu = &made;
}

absl::StatusOr<const Menu*> Menus::ForNode(int index, ReduceSet kinds) {
  const Node& node = program_.nodes[index];
  // Making a partial of another kind only to keep it would gain nothing.
  kinds |= usual_kinds_;
  std::vector<PinKey> pins;
  for (const int output : node.outputs) {
    pins.push_back(KeyOf(program_.PinOf(output)));
  }
  const bool pinned = absl::c_any_of(
      pins, [](const PinKey& pin) { return pin.second != kNone; });
  const int gradient =
      node.gradient == kNone ? kNone : program_.nodes[node.gradient].op;
  const Menu*& menu =
      nodes_[{node.op, gradient, kinds.bits(), std::move(pins)}];
  if (menu == nullptr) {
    ASSIGN_OR_RETURN(menu, MakeForNode(index, kinds, pinned));
  }
  return menu;
}

const Menu* Menus::ForAlike(int type, const Menu& stored, int of) {
  if (type == of) return &stored;
  const Menu*& menu = alike_[{type, &stored}];
  if (menu != nullptr) return menu;
  std::vector<int> labels = *stored.own.outputs[0];
  for (int& label : labels) label = LabelOf(type, placements_.all(of)[label]);
  Menu& made = menus_.emplace_back(stored);
  made.own.outputs = {Intern(std::move(labels))};
  return menu = &made;
}

const Menu* Menus::ForGiven(int index, const Menu& stored, int of) {
  Draft draft = {&program_.OpOf(index)};
  for (const int label : *stored.own.outputs[0]) {
    const Strategy strategy =
        CutLike(draft.op->signature, placements_.all(of)[label]);
    Add(strategy, PlaceOn(draft, strategy), draft);
  }
  return &menus_.emplace_back(Menu{Finish(std::move(draft))});
}

void Menus::Add(const Strategy& strategy, const Answer& answer, Draft& draft) {
  const TypedOp& op = *draft.op;
  draft.part.strategies.push_back(strategy);
  draft.labels.resize(answer.inputs.size() + answer.outputs.size());
  auto column = draft.labels.begin();
  for (const auto& [types, placed] :
       {std::pair(&op.input_types, &answer.inputs),
        std::pair(&op.output_types, &answer.outputs)}) {
    for (size_t slot = 0; slot < types->size(); ++slot, ++column) {
      if ((*types)[slot] == kNone) continue;
      column->push_back(LabelOf((*types)[slot], (*placed)[slot].dist_attr));
    }
  }
  entries_.Add(kEntriesPerStrategy + std::ssize(strategy.cuts));
  draft.part.seconds.push_back(KernelCost(op.signature, strategy.cuts,
                                          context_.mesh,
                                          context_.pricing.cluster)
                                   .seconds());
  draft.part.scratch_bytes.push_back(
      ScratchBytes(op.signature, strategy.cuts, context_.mesh));
}

Menu::Part Menus::Finish(Draft draft) {
  Menu::Part part = std::move(draft.part);
  for (size_t i = 0; i < draft.labels.size(); ++i) {
    (i < draft.op->inputs.size() ? part.inputs : part.outputs)
        .push_back(Intern(std::move(draft.labels[i])));
  }
  return part;
}

Answer Menus::PlaceOn(const Draft& draft, const Strategy& strategy) {
  const TypedOp& op = *draft.op;
  entries_.Add(2 * std::ssize(op.inputs) + 2 * std::ssize(op.output_types));
  return Place(op.signature, strategy, op.inputs);
}

absl::StatusOr<const Menu*> Menus::MakeForNode(int index, ReduceSet kinds,
                                               bool pinned) {
  Draft own = {&program_.OpOf(index)};
  Draft gradient;
  std::optional<GradientTie> tie;
  if (program_.nodes[index].gradient != kNone) {
    gradient.op = &program_.OpOf(program_.nodes[index].gradient);
    tie.emplace(*gradient.op, context_.mesh);
  }
  const auto offer = [&](const Strategy& strategy) {
    const Answer answer = PlaceOn(own, strategy);
    if (!MeetsPins(program_, index, answer)) return;
    const bool autograd = context_.autograd_compatible;
    if (autograd && !AutogradRuns(context_.mesh, answer)) return;
    if (!tie) return Add(strategy, answer, own);
    if (!pinned && KeepsWhatGradientReads(*own.op, *gradient.op, strategy)) {
      return;
    }
    const Strategy tied = tie->Follow(answer);
    if (autograd &&
        !AutogradDerives(*gradient.op, answer, PlaceOn(gradient, tied))) {
      return;
    }
    const int summable = (tie->SummableDims(tied) & mesh_dims_).bits();
    for (int summed = 0; summed <= summable; ++summed) {
      if ((summed & ~summable) != 0) continue;
      const Strategy variant =
          GradientTie::WithSumsKept(tied, MeshDimSet::FromBits(summed));
      Add(strategy, answer, own);
      Add(variant, PlaceOn(gradient, variant), gradient);
    }
  };

  StrategyOptions options = {.mesh_dims = mesh_dims_, .kept_kinds = kinds};
  options.explore = [this](const Strategy& strategy, FactorId, MeshDimSet) {
    return absl::c_all_of(strategy.cuts,
                          [this](Cuts cuts) { return orders_.Allows(cuts); });
  };
  absl::Status status;
  ForEachStrategy(own.op->signature, context_.mesh, options,
                  [&](const Strategy& strategy) {
                    offer(strategy);
                    status = entries_.Check();
                    return status.ok();
                  });
  RETURN_IF_ERROR(status);
  if (own.part.seconds.empty()) return UnmetPins(context_, index);
  return &menus_.emplace_back(
      Menu{Finish(std::move(own)), Finish(std::move(gradient))});
}

}  // namespace shardplan
