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

// Of one element.
int ByteSize(DType dtype);

absl::string_view DTypeName(DType dtype);
std::optional<DType> ParseDType(absl::string_view name);

// Every name, for error messages.
std::string AllDTypeNames();

}  // namespace shardplan

#endif  // SHARDPLAN_CORE_PLACEMENT_DTYPE_H_
