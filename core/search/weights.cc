#include "core/search/weights.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/solver/simplex.h"

namespace shardplan {
namespace {

// At 1, kernels would cost nothing.
constexpr double kMostExposure = 0.995;

double Weighed(const TimeSheet& weights, const TimeSheet& seconds) {
  double sum = 0;
  for (size_t i = 0; i < seconds.phases().size(); ++i) {
    sum += Dot(weights.phases()[i], seconds.phases()[i]);
  }
  return sum;
}

}  // namespace

Weights::Weights(const PlanContext& context)
    : once_(1 / context.program.schedule.Length()),
      kinds_(context.timeline.phases().size()),
      weights_(context.timeline),
      hidden_weights_(context.timeline) {
  if (context.program.overlap) {
    std::vector<std::vector<int>> ops(kinds_.size());
    for (int node = 0; node < std::ssize(context.program.nodes); ++node) {
      ops[context.timeline.PhaseAt(context.timeline.MomentOf(node))].push_back(
          context.program.nodes[node].op);
    }
    // A phase is like another only if it has the same traffic beside it.
    for (const Read& read : context.timeline.reads()) {
      if (read.beside == kNone) continue;
      ops[read.beside].push_back(context.program.tensors[read.tensor].type);
    }
    absl::flat_hash_map<std::vector<int>, int> kinds;
    for (size_t i = 0; i < ops.size(); ++i) {
      kinds_[i] =
          kinds.try_emplace(std::move(ops[i]), kinds.size()).first->second;
    }
    kind_count_ = static_cast<int>(kinds.size());
  }
  Set(std::vector<double>(size_t{2} * kind_count_));
  hidden_weights_ = weights_;
}

void Weights::Set(const std::vector<double>& exposures) {
  for (size_t i = 0; i < kinds_.size(); ++i) {
    const double special = exposures[kinds_[i]];
    const double mean =
        once_ * special + (1 - once_) * exposures[kind_count_ + kinds_[i]];
    weights_.phases()[i] = {
        .kernels = 1 - mean,
        .beside = kContention + (1 - kContention) * mean,
        .sends = 1,
        .beside_once = once_ * (kContention + (1 - kContention) * special),
        .alone_once = once_};
  }
}

double Weights::Weigh(const TimeSheet& seconds) const {
  return Weighed(weights_, seconds);
}

void Weights::Add(const TimeSheet& seconds) {
  Plane plane = {Weighed(hidden_weights_, seconds),
                 std::vector<double>(size_t{2} * kind_count_)};
  for (size_t i = 0; i < kinds_.size(); ++i) {
    const Lanes& lanes = seconds.phases()[i];
    const double excess = (1 - kContention) * lanes.beside - lanes.kernels;
    plane.slopes[kinds_[i]] +=
        once_ * (excess + (1 - kContention) * lanes.beside_once);
    plane.slopes[kind_count_ + kinds_[i]] += (1 - once_) * excess;
  }
  planes_.push_back(std::move(plane));
}

double Weights::Adjust() {
  // Only the exposures with the steepest rise are worth a column.
  constexpr size_t kMostColumns = 256;
  std::vector<std::pair<double, int>> rises;
  for (int i = 0; i < 2 * kind_count_; ++i) {
    double rise = 0;
    for (const Plane& plane : planes_) rise = std::max(rise, plane.slopes[i]);
    if (rise > 0) rises.emplace_back(-rise, i);
  }
  std::sort(rises.begin(), rises.end());
  rises.resize(std::min(rises.size(), kMostColumns));
  const double unit = planes_[0].cost;
  if (unit == 0) return 0;

  // Over the value, then those exposures.
  std::vector<solver::Constraint> constraints;
  for (const Plane& plane : planes_) {
    constraints.push_back({{1}, plane.cost / unit});
    for (const auto& [rise, i] : rises) {
      constraints.back().coefficients.push_back(-plane.slopes[i] / unit);
    }
  }
  for (size_t column = 1; column <= rises.size(); ++column) {
    constraints.push_back(
        {std::vector<double>(1 + rises.size()), kMostExposure});
    constraints.back().coefficients[column] = 1;
  }
  solver::Effort effort(nullptr);
  const std::vector<double> x =
      solver::MaximizeFirst(std::move(constraints), effort).x;
  std::vector<double> exposures(size_t{2} * kind_count_);
  for (size_t i = 0; i < rises.size(); ++i) {
    exposures[rises[i].second] = std::clamp(x[1 + i], 0.0, kMostExposure);
  }
  Set(exposures);
  return x[0] * unit;
}

}  // namespace shardplan
