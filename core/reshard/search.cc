#include "core/reshard/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/status_macros.h"
#include "core/reshard/steps.h"

namespace shardplan {
namespace {

constexpr int32_t kNoNode = -1;
// Mostly for its memory, so that the limit on work bounds that too.
constexpr int64_t kWorkPerNode = 64;
constexpr int64_t kWorkPerStep = 2;

PathEnds WithSource(PathEnds ends, const DistAttr& source) {
  ends.AddSource(source);
  return ends;
}

// If the target only adds to the source, the path that does so: no other is as
// short. A search would first try every way to slice, since all are free.
std::optional<Path> FindLocalPath(const DistAttr& source,
                                  const DistAttr& target) {
  if (!OnlyAdds(source, target)) return {};
  Path path = {source};
  DistAttr at = source;
  for (size_t dim = 0; dim < source.cuts.size(); ++dim) {
    if (at.cuts[dim] == target.cuts[dim]) continue;
    at.cuts[dim] = target.cuts[dim];
    path.push_back(at);
  }
  if (at != target) path.push_back(target);
  return path;
}

}  // namespace

bool OnlyAdds(const DistAttr& source, const DistAttr& target) {
  for (const int mesh_dim : source.partials.mesh_dims()) {
    if (source.partials[mesh_dim] != target.partials[mesh_dim]) return false;
  }
  for (size_t dim = 0; dim < source.cuts.size(); ++dim) {
    if (!target.cuts[dim].StartsWith(source.cuts[dim])) return false;
  }
  return true;
}

absl::StatusOr<Reshard> ReshardSearch::Plan(const ProcessMesh& mesh,
                                            const Cluster& cluster,
                                            const TensorSpec& tensor,
                                            const DistAttr& target,
                                            WorkMeter& meter) {
  PathEnds ends;
  ends.AddTarget(target);
  ReshardSearch search(mesh, cluster, tensor, ends, meter);
  search.bound_.emplace(search.graph_, search.graph_.Pack(target));
  ASSIGN_OR_RETURN(std::optional<Reshard> reshard,
                   search.To(target, kAnySeconds));
  return *std::move(reshard);
}

ReshardSearch::ReshardSearch(const ProcessMesh& mesh, const Cluster& cluster,
                             const TensorSpec& tensor, const PathEnds& ends,
                             WorkMeter& meter)
    : source_(tensor.dist_attr),
      graph_(mesh, cluster, tensor.shape, tensor.dtype,
             WithSource(ends, source_)),
      start_(graph_.Pack(source_)),
      meter_(meter) {
  // The graph keeps a group for each set of mesh dims.
  meter.Add(kWorkPerNode + 2 * int64_t{graph_.mesh_dims().bits()});
}

double ReshardSearch::LeastSeconds(const DistAttr& target) const {
  return DistanceBound(graph_, graph_.Pack(target)).From(start_).seconds;
}

ReshardSearch::Node& ReshardSearch::Reach(PackedPlacement placement,
                                          Distance reached, int32_t parent) {
  const auto [found, is_new] = index_of_.try_emplace(placement, nodes_.size());
  if (is_new) {
    meter_.Add(kWorkPerNode);
    nodes_.push_back({.placement = placement,
                      .left = bound_ ? bound_->From(placement) : Distance()});
  }
  Node& node = nodes_[found->second];
  // Only a bound can lead to a node before its best path does.
  if (!is_new &&
      ((node.expanded && !bound_) || !IsShorter(reached, node.reached))) {
    return node;
  }
  node.reached = reached;
  node.parent = parent;
  node.expanded = false;
  const Distance whole = reached + node.left;
  queue_.push({Weight(whole), static_cast<int16_t>(whole.steps),
               static_cast<int16_t>(node.left.steps), found->second});
  return node;
}

// PERMUTEs would be most of all steps. But wherever one leads from `node`, one
// from the start of its rival leads too, over the mesh dims of both.
StepGraph::Wanted ReshardSearch::UsefulSteps(const Node& node) const {
  // With unit dims, a wider PERMUTE can cost more than two narrow ones.
  if (node.rival_seconds == kAnySeconds || graph_.has_unit_dims()) return {};
  const double lead = node.reached.seconds - node.rival.seconds;
  const double rounding = node.rival_seconds * kSharePerStep / 4;
  // One that only ties is of use if it saves a step.
  return {.rival_dims = node.rival_dims,
          .rival_lead = node.reached.steps < node.rival.steps
                            ? std::nextafter(lead - rounding, -kAnySeconds)
                            : lead + rounding};
}

absl::Status ReshardSearch::Expand(int32_t index) {
  nodes_[index].expanded = true;
  const Distance here = nodes_[index].reached;
  return graph_.ForEachStep(
      nodes_[index].placement, UsefulSteps(nodes_[index]), meter_,
      [&](PackedPlacement to, StepKind kind, MeshDimSet mesh_dims,
          double seconds) {
        meter_.Add(kWorkPerStep);
        const Distance there = here + Distance{seconds, 1};
        Node& next = Reach(to, there, index);
        if (kind == StepKind::kPermute && there.seconds < next.rival_seconds) {
          next.rival_dims = mesh_dims;
          next.rival = here;
          next.rival_seconds = there.seconds;
        }
      });
}

absl::StatusOr<int32_t> ReshardSearch::Settle(PackedPlacement goal,
                                              double most_seconds) {
  if (nodes_.empty()) {
    constexpr size_t kUsualNodes = 96;
    nodes_.reserve(kUsualNodes);
    index_of_.reserve(kUsualNodes);
    Reach(start_, {}, kNoNode);
  }
  if (const auto found = index_of_.find(goal);
      found != index_of_.end() && nodes_[found->second].expanded) {
    return found->second;
  }
  // The queue never runs out first: every placement can be reached.
  while (true) {
    if (bound_ && bound_->IsWorthSharpening(nodes_.size())) {
      bound_->Sharpen(meter_);
      nodes_.clear();
      index_of_.clear();
      queue_ = {};
      Reach(start_, {}, kNoNode);
    }
    const Waiting next = queue_.top();
    const Node& node = nodes_[next.node];
    if (node.placement == goal) return next.node;
    if (next.weight > Weight({most_seconds, next.steps + 1})) return kNoNode;
    queue_.pop();
    if (!node.expanded) RETURN_IF_ERROR(Expand(next.node));
  }
}

absl::StatusOr<std::optional<Reshard>> ReshardSearch::To(const DistAttr& target,
                                                         double most_seconds) {
  RETURN_IF_ERROR(meter_.Check());
  const PackedPlacement goal = graph_.Pack(target);
  std::optional<Path> path;
  if (!graph_.has_unit_dims()) {
    path = FindLocalPath(graph_.Unpack(start_), graph_.Unpack(goal));
  }
  if (!path) {
    ASSIGN_OR_RETURN(int32_t index, Settle(goal, most_seconds));
    if (index == kNoNode) return std::nullopt;
    path.emplace();
    for (; index != kNoNode; index = nodes_[index].parent) {
      path->push_back(graph_.Unpack(nodes_[index].placement));
    }
    std::reverse(path->begin(), path->end());
  }
  return StepsAlong(graph_, source_, *path, target, meter_);
}

}  // namespace shardplan
