#ifndef SHARDPLAN_CORE_PLACEMENT_DTYPE_H_
#define SHARDPLAN_CORE_PLACEMENT_DTYPE_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/string_view.h"

namespace shardplan {

// The floating and complex types come first: IsInexact relies on it.
enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kComplex64,
  kComplex128,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
};

// Whether `dtype` is floating or complex.
inline bool IsInexact(DType dtype) { return dtype <= DType::kComplex128; }

inline bool IsFloating(DType dtype) { return dtype < DType::kComplex64; }

// The dtype in which two tensors are combined. It is PyTorch's, and for the
// wide unsigned and 8-bit floating types, which that refuses, the narrowest
// that holds both.
DType Promote(DType a, DType b);

// The same for a tensor and one without dims, whose width counts only if it is
// of a higher kind: bool, integer, floating and complex, in that order.
DType PromoteWithScalar(DType tensor, DType scalar);

// Of one element.
int ByteSize(DType dtype);

absl::string_view DTypeName(DType dtype);
std::optional<DType> ParseDType(absl::string_view name);

// Every name, for error messages.
std::string AllDTypeNames();

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_DTYPE_H_
