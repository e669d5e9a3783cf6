#include "core/inference/ranking.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/status_macros.h"
#include "core/inference/enumerate.h"
#include "core/inference/price.h"

namespace shardplan {
namespace {

// Bounds are summed in another order than costs, so they round differently.
constexpr double kRoundingShare = 1e-9;

// The best strategies so far. Later ones lose ties.
class Shortlist {
 public:
  // At least `capacity` strategies are known to take no more than `ceiling`.
  explicit Shortlist(size_t capacity,
                     double ceiling = ReshardSearch::kAnySeconds)
      : capacity_(capacity), ceiling_(ceiling) {}

  bool is_full() const { return heap_.size() == capacity_; }

  // A strategy that takes longer has no chance.
  double most_seconds() const {
    if (!is_full()) return ceiling_;
    return std::min(ceiling_, heap_.front().seconds * (1 + kRoundingShare));
  }

  // Whether a strategy with at least these seconds and steps has none.
  bool RulesOut(double seconds, size_t steps) const {
    return seconds > most_seconds() ||
           (is_full() && heap_.front().seconds == 0 &&
            steps >= heap_.front().steps);
  }

  void Offer(const Strategy& strategy, double seconds, size_t steps) {
    Entry entry = {seconds, steps, offers_++};
    if (is_full()) {
      if (!(entry < heap_.front())) return;
      std::pop_heap(heap_.begin(), heap_.end());
      entry.slot = heap_.back().slot;
      heap_.pop_back();
      strategies_[entry.slot] = strategy;
    } else {
      entry.slot = strategies_.size();
      strategies_.push_back(strategy);
    }
    heap_.push_back(entry);
    std::push_heap(heap_.begin(), heap_.end());
  }

  std::vector<Strategy> Sorted() && {
    std::sort(heap_.begin(), heap_.end());
    std::vector<Strategy> sorted;
    sorted.reserve(heap_.size());
    for (const Entry& entry : heap_) {
      sorted.push_back(std::move(strategies_[entry.slot]));
    }
    return sorted;
  }

 private:
  struct Entry {
    double seconds;
    size_t steps;
    size_t offer;
    size_t slot;  // In `strategies_`.

    bool operator<(const Entry& other) const {
      return std::tie(seconds, steps, offer) <
             std::tie(other.seconds, other.steps, other.offer);
    }
  };

  size_t capacity_;
  double ceiling_;
  size_t offers_ = 0;
  std::vector<Entry> heap_;  // The worst on top.
  std::vector<Strategy> strategies_;
};

// A strategy as StrategyOptions::explore sees it.
struct Unfinished {
  const Strategy& strategy;
  FactorId first_open;
  MeshDimSet unused;
};

// Where no completion of a strategy places an operand like some model.
struct Departures {
  MeshDimSet lost;   // The model cuts or holds a partial there.
  MeshDimSet added;  // The model holds copies there.
};

// `placed` is the operand under the unfinished strategy. Ignores cuts' order.
Departures FindDepartures(const Signature& signature, const Unfinished& at,
                          const Operand& operand, const DistAttr& placed,
                          const DistAttr& model) {
  MeshDimSet lost;
  MeshDimSet used = placed.partials.mesh_dims();
  MeshDimSet used_by_model = model.partials.mesh_dims();
  for (const int mesh_dim : used_by_model - at.unused) {
    if (placed.partials[mesh_dim] != model.partials[mesh_dim]) {
      lost.insert(mesh_dim);
    }
  }
  for (int axis = 0; axis < operand.dims.size(); ++axis) {
    const MeshDimSet has = placed.cuts[axis].ToSet();
    const MeshDimSet wants = model.cuts[axis].ToSet();
    used |= has;
    used_by_model |= wants;
    if ((wants - has).empty()) continue;
    const auto factors = signature.FactorsOf(operand.dims[axis]);
    const bool is_open =
        std::any_of(factors.begin(), factors.end(), [&](FactorId id) {
          return id >= at.first_open &&
                 signature.factors[id].role != Factor::Role::kWhole;
        });
    lost |= wants - has - (is_open ? at.unused : MeshDimSet());
  }
  return {lost, used - used_by_model};
}

// No completion's kernel is quicker: a mesh dim divides its work at best.
double LeastKernelSeconds(const RankedOp& op, const Unfinished& at) {
  double seconds =
      KernelCost(op.signature, at.strategy.cuts, op.mesh, op.cluster)
          .compute_seconds;
  if (at.first_open == std::ssize(op.signature.factors)) return seconds;
  for (const int mesh_dim : at.unused) {
    seconds /= static_cast<double>(op.mesh.size(mesh_dim));
  }
  return seconds;
}

// ForEachStrategy within the meter's limit.
absl::Status Walk(const RankedOp& op,
                  absl::FunctionRef<bool(const Unfinished&)> explore,
                  absl::FunctionRef<absl::Status(const Strategy&)> visit) {
  const Signature& signature = op.signature;
  int64_t size = std::ssize(signature.dim_factors);
  for (const Operand& input : signature.inputs) size += 2 + input.dims.size();
  for (const Operand& output : signature.outputs)
    size += 1 + output.dims.size();

  absl::Status status;
  const auto may_go_on = [&] {
    op.meter.Add(size);
    if (status.ok()) status = op.meter.Check();
    return status.ok();
  };
  StrategyOptions options;
  options.explore = [&](const Strategy& strategy, FactorId first_open,
                        MeshDimSet unused) {
    return may_go_on() && explore({strategy, first_open, unused});
  };
  ForEachStrategy(signature, op.mesh, options, [&](const Strategy& strategy) {
    if (may_go_on()) status = visit(strategy);
    return status.ok();
  });
  return status;
}

class ForwardRanking {
 public:
  ForwardRanking(const RankedOp& op, absl::Span<const TensorSpec> given,
                 InputReshards& reshards, size_t count)
      : op_(op),
        given_(given),
        reshards_(reshards),
        count_(count),
        shortlist_(count) {
    for (size_t i = 0; i < given.size(); ++i) {
      if (op.signature.inputs[i].present) inputs_.push_back({i});
    }
  }

  absl::StatusOr<std::vector<Strategy>> Run(const Strategy& favourite) && {
    // Its reshards are then those of its own priced answer, to the last bit.
    RETURN_IF_ERROR(reshards_.For(favourite).status());
    if (count_ == 1) {
      ASSIGN_OR_RETURN(const double ceiling, FindCeiling());
      shortlist_ = Shortlist(count_, ceiling);
    }
    RETURN_IF_ERROR(Consider(favourite));
    RETURN_IF_ERROR(Walk(
        op_, [&](const Unfinished& at) { return HasChance(at); },
        [&](const Strategy& strategy) {
          return strategy == favourite ? absl::OkStatus() : Consider(strategy);
        }));
    return std::move(shortlist_).Sorted();
  }

 private:
  struct Input {
    size_t index;
    DistAttr needed;
    double least_seconds;
  };

  void PlaceInputs(const Strategy& strategy) {
    const Placer placer(op_.signature, strategy);
    for (Input& input : inputs_) {
      input.needed = {};
      placer.PlaceInput(op_.signature.inputs[input.index], input.needed);
    }
  }

  // What the best strategy takes that only slices its inputs or makes them
  // partial. Knowing it spares most searches for reshards.
  absl::StatusOr<double> FindCeiling() {
    double least = ReshardSearch::kAnySeconds;
    const auto explore = [&](const Unfinished& at) {
      if (LeastKernelSeconds(op_, at) >= least) return false;
      PlaceInputs(at.strategy);
      return absl::c_all_of(inputs_, [&](const Input& input) {
        return DeparturesOf(input, at).lost.empty();
      });
    };
    RETURN_IF_ERROR(Walk(op_, explore, [&](const Strategy& strategy) {
      PlaceInputs(strategy);
      if (absl::c_all_of(inputs_, [&](const Input& input) {
            return OnlyAdds(given_[input.index].dist_attr, input.needed);
          })) {
        least = std::min(least, KernelCost(op_.signature, strategy.cuts,
                                           op_.mesh, op_.cluster)
                                    .seconds());
      }
      return absl::OkStatus();
    }));
    return least * (1 + kRoundingShare);
  }

  Departures DeparturesOf(const Input& input, const Unfinished& at) const {
    return FindDepartures(op_.signature, at, op_.signature.inputs[input.index],
                          input.needed, given_[input.index].dist_attr);
  }

  bool HasChance(const Unfinished& at) {
    if (!shortlist_.is_full()) return true;
    PlaceInputs(at.strategy);
    double seconds = LeastKernelSeconds(op_, at);
    size_t steps = 0;
    for (const Input& input : inputs_) {
      const auto [lost, added] = DeparturesOf(input, at);
      if (!lost.empty()) seconds += reshards_.LeastSeconds(input.index, lost);
      if (!(lost | added).empty()) ++steps;
    }
    return !shortlist_.RulesOut(seconds, steps);
  }

  absl::Status Consider(const Strategy& strategy) {
    PlaceInputs(strategy);
    const Cost kernel =
        KernelCost(op_.signature, strategy.cuts, op_.mesh, op_.cluster);
    double spare_seconds = shortlist_.most_seconds() - kernel.seconds();
    for (Input& input : inputs_) {
      if (spare_seconds < 0) return absl::OkStatus();
      input.least_seconds =
          shortlist_.is_full()
              ? reshards_.LeastSeconds(input.index, input.needed)
              : 0;
      spare_seconds -= input.least_seconds;
    }
    Cost cost;
    size_t steps = 0;
    for (const Input& input : inputs_) {
      if (spare_seconds < 0) return absl::OkStatus();
      spare_seconds += input.least_seconds;
      ASSIGN_OR_RETURN(const Reshard* const reshard,
                       reshards_.To(input.index, input.needed, spare_seconds));
      if (reshard == nullptr) return absl::OkStatus();
      spare_seconds -= reshard->cost.seconds();
      cost += reshard->cost;
      steps += reshard->steps.size();
    }
    cost += kernel;  // Last, as in Price.
    shortlist_.Offer(strategy, cost.seconds(), steps);
    return absl::OkStatus();
  }

  const RankedOp& op_;
  absl::Span<const TensorSpec> given_;
  InputReshards& reshards_;
  const size_t count_;
  Shortlist shortlist_;
  std::vector<Input> inputs_;  // The present ones, under the latest strategy.
};

// Whether `fits(output, placed, model)` holds for each wanted output.
template <typename Fits>
bool AllOutputsFit(const Signature& signature, const Strategy& strategy,
                   absl::Span<const TensorSpec> wanted, Fits fits) {
  const Placer placer(signature, strategy);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const Operand& output = signature.outputs[i];
    if (wanted[i].absent || !output.present) continue;
    DistAttr placed;
    placer.PlaceOutput(output, placed);
    if (!fits(output, placed, wanted[i].dist_attr)) return false;
  }
  return true;
}

bool MayProduce(const Signature& signature, const Unfinished& at,
                absl::Span<const TensorSpec> wanted) {
  return AllOutputsFit(
      signature, at.strategy, wanted,
      [&](const Operand& output, const DistAttr& placed,
          const DistAttr& model) {
        for (int axis = 0; axis < output.dims.size(); ++axis) {
          const auto factors = signature.FactorsOf(output.dims[axis]);
          if (!factors.empty() &&
              !model.cuts[axis].StartsWith(at.strategy.cuts[factors[0]])) {
            return false;
          }
        }
        const auto [lost, added] =
            FindDepartures(signature, at, output, placed, model);
        return (lost | added).empty();
      });
}

}  // namespace

absl::StatusOr<std::vector<Strategy>> RankForward(
    const RankedOp& op, absl::Span<const TensorSpec> given,
    InputReshards& reshards, const Strategy& favourite, size_t count) {
  return ForwardRanking(op, given, reshards, count).Run(favourite);
}

absl::StatusOr<std::vector<Strategy>> RankReverse(
    const RankedOp& op, absl::Span<const TensorSpec> wanted, size_t count) {
  Shortlist shortlist(count);
  const auto explore = [&](const Unfinished& at) {
    return MayProduce(op.signature, at, wanted) &&
           !shortlist.RulesOut(LeastKernelSeconds(op, at), /*steps=*/0);
  };
  const auto is_equal = [](const Operand&, const DistAttr& placed,
                           const DistAttr& model) { return placed == model; };
  RETURN_IF_ERROR(Walk(op, explore, [&](const Strategy& strategy) {
    if (AllOutputsFit(op.signature, strategy, wanted, is_equal)) {
      const Cost cost =
          KernelCost(op.signature, strategy.cuts, op.mesh, op.cluster);
      shortlist.Offer(strategy, cost.seconds(), /*steps=*/0);
    }
    return absl::OkStatus();
  }));
  return std::move(shortlist).Sorted();
}

}  // namespace shardplan
