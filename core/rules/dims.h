#ifndef SHARDPLAN_CORE_RULES_DIMS_H_
#define SHARDPLAN_CORE_RULES_DIMS_H_

#include <cstdint>
#include <initializer_list>

#include "absl/container/inlined_vector.h"

namespace shardplan {

// Names a dim of one Signature. Tensors that share a Dim are cut alike on it.
enum class Dim : int32_t {};

// A tensor's dims, with the slicing that rules need. As in Python, a negative
// axis counts from the end.
class Dims {
 public:
  Dims() = default;
  // Implicit, so that rules can write `batch + rows + columns`.
  Dims(Dim dim) : dims_({dim}) {}  // NOLINT(google-explicit-constructor)
  Dims(std::initializer_list<Dim> dims) : dims_(dims) {}

  int size() const { return static_cast<int>(dims_.size()); }
  bool empty() const { return dims_.empty(); }
  const Dim* begin() const { return dims_.data(); }
  const Dim* end() const { return dims_.data() + dims_.size(); }
  Dim operator[](int axis) const { return dims_[Index(axis)]; }
  Dim& operator[](int axis) { return dims_[Index(axis)]; }
  void push_back(Dim dim) { dims_.push_back(dim); }

  Dims Before(int axis) const { return Dims(begin(), begin() + Index(axis)); }
  Dims From(int axis) const { return Dims(begin() + Index(axis), end()); }

  // These dims with the one at `axis` replaced by any number of others.
  Dims With(int axis, const Dims& others) const;
  Dims Without(int axis) const { return With(axis, {}); }

 private:
  Dims(const Dim* first, const Dim* last) : dims_(first, last) {}
  int Index(int axis) const { return axis < 0 ? axis + size() : axis; }

  absl::InlinedVector<Dim, 6> dims_;
};

inline Dims operator+(Dims left, const Dims& right) {
  for (const Dim dim : right) left.push_back(dim);
  return left;
}

inline Dims Dims::With(int axis, const Dims& others) const {
  return Before(axis) + others + From(Index(axis) + 1);
}

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_DIMS_H_
