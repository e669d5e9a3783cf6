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

  // Of an input, with its optimizer state.
  double StoredBytes(const Tensor& input, int label) const {
    const double own = bytes(input.type)[label];
    const double elements = own / ByteSize(program_.types[input.type].dtype);
    return own + std::ceil(elements * input.state_bytes_per_element);
  }

 private:
  struct OfType {
    absl::flat_hash_map<DistAttr, int> labels;
    std::vector<DistAttr> all;
    std::vector<double> bytes;  // On the busiest process.
  };

  const Program& program_;
  const ProcessMesh& mesh_;
  std::vector<OfType> types_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLAN_PLACEMENTS_H_
