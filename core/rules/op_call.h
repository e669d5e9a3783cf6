#ifndef SHARDPLAN_CORE_RULES_OP_CALL_H_
#define SHARDPLAN_CORE_RULES_OP_CALL_H_

#include <cstdint>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "core/base/errors.h"
#include "core/base/small_set.h"
#include "core/placement/tensor_spec.h"
#include "core/rules/attrs.h"
#include "core/rules/signature.h"

namespace shardplan {

using AxisSet = SmallSet<int, uint64_t>;

// A tensor's shape and dtype, and where in the request they came from. It has
// no placement, because rules state mathematics and never see the mesh.
struct Argument {
  ShapeView shape;
  DType dtype = DType::kFloat32;
  bool present = false;
  bool from_outputs = false;
  int request_index = 0;

  // Such as "inputs[2]".
  std::string Field() const {
    return Indexed(from_outputs ? "outputs" : "inputs", request_index);
  }
};
using Arguments = absl::InlinedVector<Argument, 6>;

// What a rule sees of one call. Operands are numbered flat, lists spelled out.
// The required ones are present, and omitted ones are there as absent.
struct OpCall {
  absl::string_view op;
  Arguments inputs;
  Arguments outputs;  // As far as the caller gave them.
  Attrs attrs;
  ObligationSet allowed;  // Of those that only some callers can meet.

  int input_count() const { return static_cast<int>(inputs.size()); }
  bool Has(int input) const { return inputs[input].present; }
  ShapeView ShapeOf(int input) const { return inputs[input].shape; }
  DType DTypeOf(int input) const { return inputs[input].dtype; }
  // The dtype in which the inputs from `first` up to `end` are combined.
  DType Promoted(int first, int end) const;
  DType Promoted() const { return Promoted(0, input_count()); }
  int Rank(int input) const { return static_cast<int>(ShapeOf(input).size()); }
  // A negative `dim` counts from the end.
  int64_t Size(int input, int dim) const {
    return ShapeOf(input)[dim < 0 ? dim + Rank(input) : dim];
  }
  bool HasOutput(size_t output) const {
    return output < outputs.size() && outputs[output].present;
  }

  // Each of these passes an absent input.
  absl::Status CheckRank(int input, int rank) const {
    return CheckRank(input, rank, rank);
  }
  absl::Status CheckMinRank(int input, int least) const {
    return CheckRank(input, least, kMaxTensorRank.value);
  }
  absl::Status CheckRank(int input, int least, int most) const;

  // An int attribute that is at least `least`.
  absl::StatusOr<int64_t> IntAtLeast(absl::string_view name,
                                     int64_t least) const;

  // `axis`, from attribute `name`, as an index into `rank` dims.
  absl::StatusOr<int> Axis(absl::string_view name, int64_t axis,
                           int rank) const;
  absl::StatusOr<int> Axis(absl::string_view name, int rank) const {
    return Axis(name, attrs.Int(name), rank);
  }

  // Distinct `axes`, from attribute `name`, of `rank` dims. As in Paddle, a
  // scalar takes axis 0 or -1, which then names nothing.
  absl::StatusOr<AxisSet> Axes(absl::string_view name,
                               absl::Span<const int64_t> axes, int rank) const;

  // "inputs[1].shape: got [3, 4], but <op> needs <need>".
  template <typename... Pieces>
  absl::Status BadShape(int input, const Pieces&... need) const {
    return Invalid(inputs[input].Field(), ".shape: got ",
                   FormatSizes(ShapeOf(input)), ", but ", op, " needs ",
                   need...);
  }

  // "attrs.<name>: got [0, 1], but <op> needs <need>".
  template <typename... Pieces>
  absl::Status BadInts(absl::string_view name, const Pieces&... need) const {
    return Invalid("attrs.", name, ": got ", FormatSizes(attrs.Ints(name)),
                   ", but ", op, " needs ", need...);
  }
  template <typename... Pieces>
  absl::Status BadInt(absl::string_view name, const Pieces&... need) const {
    return Invalid("attrs.", name, ": got ", attrs.Int(name), ", but ", op,
                   " needs ", need...);
  }
};

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_RULES_OP_CALL_H_
