#include "core/search/space.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"
#include "core/plan/node_strategies.h"
#include "core/reshard/reshard_table.h"

namespace shardplan {
namespace {

// The share of a plan's cost that all tie-breaks together may reach, unless
// each would then be too small to tell from rounding.
constexpr double kTieBreaksShare = 1e-11;
constexpr double kLeastTieBreakShare = 1e-13;
// Where kernels cost nothing: less than any reshard, yet not 0.
constexpr double kLeastTieBreak = 1e-150;

}  // namespace

ReduceSet Space::ArrivingKinds(int node) {
  ReduceSet kinds;
  const Ids& inputs = context_.program.nodes[node].inputs;
  const Signature& signature = context_.program.OpOf(node).signature;
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (inputs[slot] == kNone || signature.inputs[slot].linear_groups.empty()) {
      continue;
    }
    const Tensor& tensor = context_.program.tensors[inputs[slot]];
    if (tensor.producer == kNone) continue;
    const Labels labels = PartOf(tensor.producer).outputs[tensor.slot];
    const auto [entry, is_new] = kinds_.try_emplace({labels, tensor.type});
    for (size_t i = 0; is_new && i < labels->size(); ++i) {
      entry->second |= KindsOf(placements().all(tensor.type)[(*labels)[i]]);
    }
    kinds |= entry->second;
  }
  return kinds;
}

absl::StatusOr<const Menu*> Space::MenuOfNode(int index) {
  const Program& program = context_.program;
  const Node& node = program.nodes[index];
  if (node.role == Role::kGradient || node.role == Role::kReplay) {
    return node_menus_[node.backward_of];
  }
  if (node.role != Role::kGiven)
    return menus_.ForNode(index, ArrivingKinds(index));
  const Output& output = program.outputs[node.given_for];
  ASSIGN_OR_RETURN(const Menu* const stored, MenuOfOutput(output));
  return menus_.ForGiven(index, *stored, program.tensors[output.tensor].type);
}

absl::StatusOr<const Menu*> Space::MenuOfOutput(const Output& output) {
  const std::vector<Tensor>& tensors = context_.program.tensors;
  const int type = tensors[output.tensor].type;
  if (output.gradient_of != kNone) {
    return menus_.ForAlike(type, OfInput(output.gradient_of),
                           tensors[output.gradient_of].type);
  }
  const Pin pin = {.dist_attr = output.pin.value_or(DistAttr())};
  return menus_.ForStored(type, output.pin ? &pin : nullptr);
}

absl::Status Space::Build() {
  const Program& program = context_.program;
  for (int input = 0; input < program.input_count; ++input) {
    ASSIGN_OR_RETURN(
        input_menus_.emplace_back(),
        menus_.ForStored(program.tensors[input].type, program.PinOf(input)));
  }
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    ASSIGN_OR_RETURN(const Menu* const menu, MenuOfNode(node));
    node_menus_.push_back(menu);
  }
  for (const Output& output : program.outputs) {
    ASSIGN_OR_RETURN(output_menus_.emplace_back(), MenuOfOutput(output));
  }
  return PriceReshards();
}

absl::Status Space::PriceReshards() {
  const Program& program = context_.program;
  const std::vector<Read>& reads = context_.timeline.reads();
  double least_seconds = 0;
  for (int node = 0; node < std::ssize(program.nodes); ++node) {
    if (program.nodes[node].role == Role::kReplay) continue;
    least_seconds += *absl::c_min_element(PartOf(node).seconds);
  }
  const double share =
      std::max(kLeastTieBreakShare,
               kTieBreaksShare / static_cast<double>(1 + reads.size()));
  tie_break_ = std::max(share * least_seconds, kLeastTieBreak);

  seconds_.resize(context_.TariffCount());
  for (const Read& read : reads) {
    auto& seconds = seconds_[context_.TariffOf(read.tensor)];
    if (seconds) continue;
    const int type = program.tensors[read.tensor].type;
    const std::vector<DistAttr>& all = placements().all(type);
    const TensorSpec& spec = program.types[type];
    RETURN_IF_ERROR(context_.CountSearch());
    // The table, and the matrix in both its layouts.
    RETURN_IF_ERROR(context_.pricing.stop.Expect(
        static_cast<int64_t>(3 * all.size() * all.size() * sizeof(double))));
    const Cluster cluster = context_.ClusterOf(read.tensor);
    ASSIGN_OR_RETURN(
        const ReshardTable table,
        ReshardTable::Create(context_.mesh, cluster, spec.shape, spec.dtype,
                             all, all, context_.counted_stop));
    std::vector<double> entries;
    entries.reserve(all.size() * all.size());
    for (size_t from = 0; from < all.size(); ++from) {
      for (size_t to = 0; to < all.size(); ++to) {
        entries.push_back(from == to ? 0
                                     : table.seconds(from, to) + tie_break_);
      }
    }
    seconds = solver::Matrix::OfShortestPaths(static_cast<int>(all.size()),
                                              std::move(entries));
  }
  return absl::OkStatus();
}

}  // namespace shardplan
