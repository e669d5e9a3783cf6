#include "core/rules/op_call.h"

#include "core/base/status_macros.h"

namespace shardplan {

DType OpCall::Promoted(int first, int end) const {
  // Every other dtype wins against bool.
  DType tensors = DType::kBool;
  DType scalars = DType::kBool;
  for (int i = first; i < end; ++i) {
    DType& group = Rank(i) > 0 ? tensors : scalars;
    if (Has(i)) group = Promote(group, DTypeOf(i));
  }
  return PromoteWithScalar(tensors, scalars);
}

absl::Status OpCall::CheckRank(int input, int least, int most) const {
  if (!Has(input) || (least <= Rank(input) && Rank(input) <= most)) {
    return absl::OkStatus();
  }
  if (least == most) return BadShape(input, "rank ", least);
  if (most == kMaxTensorRank.value) {
    return BadShape(input, "rank ", least, " or more");
  }
  return BadShape(input, "rank ", least, " to ", most);
}

absl::StatusOr<int64_t> OpCall::IntAtLeast(absl::string_view name,
                                           int64_t least) const {
  const int64_t value = attrs.Int(name);
  if (value < least) return BadInt(name, least, " or more");
  return value;
}

absl::StatusOr<int> OpCall::Axis(absl::string_view name, int64_t axis,
                                 int rank) const {
  if (-rank <= axis && axis < rank) {
    return static_cast<int>(axis < 0 ? axis + rank : axis);
  }
  if (rank == 0) {
    return Invalid("attrs.", name, ": got axis ", axis,
                   ", but a scalar has no dims");
  }
  return Invalid("attrs.", name, ": got axis ", axis, ", but ", op,
                 " needs one from ", -rank, " to ", rank - 1);
}

absl::StatusOr<AxisSet> OpCall::Axes(absl::string_view name,
                                     absl::Span<const int64_t> axes,
                                     int rank) const {
  AxisSet result;
  for (const int64_t given : axes) {
    if (rank == 0 && (given == 0 || given == -1)) continue;
    ASSIGN_OR_RETURN(const int axis, Axis(name, given, rank));
    if (result.contains(axis)) {
      return Invalid("attrs.", name, ": got axis ", axis, " twice, but ", op,
                     " needs distinct axes");
    }
    result.insert(axis);
  }
  return result;
}

}  // namespace shardplan
