#ifndef SHARDPLAN_CORE_PLACEMENT_MESH_H_
#define SHARDPLAN_CORE_PLACEMENT_MESH_H_

#include <bit>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "core/base/limits.h"
#include "core/base/small_set.h"
#include "core/placement/shape.h"

namespace shardplan {

using MeshDimSet = SmallSet<int, uint16_t>;

// The distinct mesh dims that cut one tensor dim, outermost first.
class Cuts {
 public:
  struct Iterator {
    int operator*() const { return static_cast<int>(rest & kEntryMask) - 1; }
    void operator++() { rest >>= kEntryBits; }
    bool operator==(const Iterator&) const = default;
    uint64_t rest;
  };

  void push_back(int mesh_dim) {
    entries_ |= static_cast<uint64_t>(mesh_dim + 1) << (kEntryBits * size());
  }
  void Append(Cuts inner) {
    entries_ |= inner.entries_ << (kEntryBits * size());
  }
  bool empty() const { return entries_ == 0; }
  int size() const {
    return (std::bit_width(entries_) + kEntryBits - 1) / kEntryBits;
  }
  Iterator begin() const { return {entries_}; }
  Iterator end() const { return {0}; }

  // The outermost `count` cuts, and those inside them.
  Cuts Before(int count) const {
    Cuts outer;
    outer.entries_ = entries_ & ((uint64_t{1} << (kEntryBits * count)) - 1);
    return outer;
  }
  Cuts From(int count) const {
    Cuts inner;
    inner.entries_ = entries_ >> (kEntryBits * count);
    return inner;
  }
  bool StartsWith(Cuts outer) const { return Before(outer.size()) == outer; }

  MeshDimSet ToSet() const {
    MeshDimSet set;
    for (const int mesh_dim : *this) set.insert(mesh_dim);
    return set;
  }
  auto operator<=>(const Cuts&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, Cuts cuts) {
    return H::combine(std::move(state), cuts.entries_);
  }

 private:
  static constexpr int kEntryBits = 4;
  static constexpr uint64_t kEntryMask = (1 << kEntryBits) - 1;
  static_assert(kMaxMeshRank.value <= kEntryMask);

  uint64_t entries_ = 0;  // Each is a mesh dim plus one, lowest bits first.
};

// A grid of processes. A process's *position* is its row-major index.
class ProcessMesh {
 public:
  // `process_ids` may be empty for 0..n-1, and must outlive the mesh. Errors
  // are about the fields "shape" and "process_ids".
  static absl::StatusOr<ProcessMesh> Create(
      ShapeView shape, absl::Span<const int64_t> process_ids = {});

  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size(int mesh_dim) const { return shape_[mesh_dim]; }
  int64_t process_count() const { return ElementCount(shape_); }

  // How many pieces `cuts` make of a dim.
  int64_t Pieces(Cuts cuts) const {
    int64_t pieces = 1;
    for (const int mesh_dim : cuts) pieces *= shape_[mesh_dim];
    return pieces;
  }

  // The distance in positions between neighbours along `mesh_dim`.
  int64_t Stride(int mesh_dim) const {
    return ElementCount(ShapeView(shape_).subspan(mesh_dim + 1));
  }
  int64_t Coordinate(int64_t position, int mesh_dim) const {
    return position / Stride(mesh_dim) % shape_[mesh_dim];
  }
  int64_t ProcessId(int64_t position) const {
    return process_ids_.empty() ? position : process_ids_[position];
  }
  bool has_default_ids() const { return process_ids_.empty(); }

 private:
  ProcessMesh(ShapeView shape, absl::Span<const int64_t> process_ids)
      : shape_(shape.begin(), shape.end()), process_ids_(process_ids) {}

  Shape shape_;
  absl::Span<const int64_t> process_ids_;
};

// Checks that the ids are non-negative and distinct. Errors are about the field
// "process_ids".
absl::Status CheckProcessIds(absl::Span<const int64_t> process_ids);

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_MESH_H_
