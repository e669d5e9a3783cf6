// Numbers the placements that a program's tensors take.
#ifndef SHARDPLAN_CORE_PLAN_PLACEMENTS_H_
#define SHARDPLAN_CORE_PLAN_PLACEMENTS_H_

#include <cmath>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/placement/local.h"
#include "core/program/program.h"

namespace shardplan {

// A placement's number is its *label*. Each tensor type has its own.
class Placements {
 public:
  // Borrows both.
  Placements(const Program& program, const ProcessMesh& mesh)
      : program_(program), mesh_(mesh), types_(program.types.size()) {}

  int Label(int type, const DistAttr& dist_attr) {
    OfType& known = types_[type];
    const auto [entry, is_new] =
        known.labels.try_emplace(dist_attr, known.all.size());
    if (is_new) {
      const TensorSpec& spec = program_.types[type];
      known.all.push_back(dist_attr);
      known.essences.push_back(Essence(dist_attr));
      known.bytes.push_back(
          LocalBytes(mesh_, spec.shape, spec.dtype, dist_attr));
    }
    return entry->second;
  }

  // These two are by label.
  const std::vector<DistAttr>& all(int type) const { return types_[type].all; }
  const std::vector<double>& bytes(int type) const {
    return types_[type].bytes;
  }

  // Of a tensor, with any optimizer state.
  double StoredBytes(const Tensor& input, int label) const {
    const double own = bytes(input.type)[label];
    const double elements = own / ByteSize(program_.types[input.type].dtype);
    return own + std::ceil(elements * input.state_bytes_per_element);
  }

  // Whether a reshard takes more than slicing and making partials.
  bool Communicates(int type, int from, int to) const {
    const DistAttr& before = types_[type].essences[from];
    const DistAttr& after = types_[type].essences[to];
    for (size_t dim = 0; dim < before.cuts.size(); ++dim) {
      if (!after.cuts[dim].StartsWith(before.cuts[dim])) return true;
    }
    for (const int mesh_dim : before.partials.mesh_dims()) {
      if (after.partials[mesh_dim] != before.partials[mesh_dim]) return true;
    }
    return false;
  }

 private:
  // Without the mesh dims of size 1.
  DistAttr Essence(const DistAttr& dist_attr) const {
    DistAttr essence;
    for (const Cuts cuts : dist_attr.cuts) {
      Cuts& kept = essence.cuts.emplace_back();
      for (const int mesh_dim : cuts) {
        if (mesh_.size(mesh_dim) > 1) kept.push_back(mesh_dim);
      }
    }
    for (const int mesh_dim : dist_attr.partials.mesh_dims()) {
      if (mesh_.size(mesh_dim) == 1) continue;
      essence.partials.Add(mesh_dim, dist_attr.partials[mesh_dim]);
    }
    return essence;
  }

  struct OfType {
    absl::flat_hash_map<DistAttr, int> labels;
    std::vector<DistAttr> all;
    std::vector<DistAttr> essences;
    std::vector<double> bytes;  // On the busiest process.
  };

  const Program& program_;
  const ProcessMesh& mesh_;
  std::vector<OfType> types_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_PLACEMENTS_H_
