// Reductions that are still pending along mesh dims.
#ifndef SHARDPLAN_CORE_PLACEMENT_PARTIALS_H_
#define SHARDPLAN_CORE_PLACEMENT_PARTIALS_H_

#include <cstdint>
#include <utility>

#include "absl/strings/string_view.h"
#include "core/base/small_set.h"
#include "core/placement/dtype.h"
#include "core/placement/mesh.h"

namespace shardplan {

// Numbered as on the wire.
enum class Reduce : uint8_t {
  kNone,
  kSum,
  kAvg,
  kMax,
  kMin,
  kProd,
  kAny,
  kAll,
};
using ReduceSet = SmallSet<Reduce, uint8_t>;

// What commutes with a linear map.
inline constexpr ReduceSet kLinearKinds = {Reduce::kSum, Reduce::kAvg};
// What commutes with an op that only moves elements.
inline constexpr ReduceSet kEveryKind = {
    Reduce::kSum,  Reduce::kAvg, Reduce::kMax, Reduce::kMin,
    Reduce::kProd, Reduce::kAny, Reduce::kAll};

inline absl::string_view ReduceName(Reduce kind) {
  constexpr absl::string_view kNames[] = {"none", "SUM",  "AVG", "MAX",
                                          "MIN",  "PROD", "ANY", "ALL"};
  return kNames[static_cast<int>(kind)];
}

// Whether a tensor of `dtype` can be a partial of `kind`.
inline bool CanHold(DType dtype, Reduce kind) {
  if (kind == Reduce::kAny || kind == Reduce::kAll) {
    return dtype == DType::kBool;
  }
  return kind != Reduce::kAvg || IsInexact(dtype);
}

// One tensor's pending reductions, by mesh dim.
class Partials {
 public:
  Reduce operator[](int mesh_dim) const {
    return static_cast<Reduce>((kinds_ >> (kKindBits * mesh_dim)) & kKindMask);
  }
  bool empty() const { return mesh_dims_.empty(); }
  MeshDimSet mesh_dims() const { return mesh_dims_; }

  // Reductions of different kinds would have to be done in a stated order, so
  // only those that commute may be pending together.
  bool CanMixWith(Reduce kind) const {
    if (empty()) return true;
    const Reduce held = (*this)[*mesh_dims_.begin()];
    return held == kind ||
           (kLinearKinds.contains(held) && kLinearKinds.contains(kind));
  }

  // `mesh_dim` has no partial yet. Adding kNone changes nothing.
  void Add(int mesh_dim, Reduce kind) {
    if (kind == Reduce::kNone) return;
    kinds_ |= static_cast<uint64_t>(kind) << (kKindBits * mesh_dim);
    mesh_dims_.insert(mesh_dim);
  }

  auto operator<=>(const Partials&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Partials& partials) {
    return H::combine(std::move(state), partials.kinds_);
  }

 private:
  static constexpr int kKindBits = 4;
  static constexpr uint64_t kKindMask = (1 << kKindBits) - 1;

  uint64_t kinds_ = 0;
  MeshDimSet mesh_dims_;
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_PARTIALS_H_
