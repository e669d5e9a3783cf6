#include "core/placement/dtype.h"

#include <bit>
#include <iterator>
#include <utility>

#include "absl/strings/str_join.h"

namespace shardplan {
namespace {

// In the order of DType.
constexpr absl::string_view kNames[] = {
    "float32",     "bfloat16",  "float16",    "float64", "float8_e4m3fn",
    "float8_e5m2", "complex64", "complex128", "bool",    "int8",
    "int16",       "int32",     "int64",      "uint8",   "uint16",
    "uint32",      "uint64"};
static_assert(std::size(kNames) == static_cast<size_t>(DType::kUInt64) + 1);
constexpr int kByteSizes[] = {4, 2, 2, 8, 1, 1, 8, 16, 1,
                              1, 2, 4, 8, 1, 2, 4, 8};
static_assert(std::size(kByteSizes) == std::size(kNames));

enum class Kind { kBool, kInteger, kFloating, kComplex };

Kind KindOf(DType dtype) {
  if (dtype == DType::kBool) return Kind::kBool;
  if (!IsInexact(dtype)) return Kind::kInteger;
  return dtype >= DType::kComplex64 ? Kind::kComplex : Kind::kFloating;
}

bool IsUnsigned(DType dtype) { return dtype >= DType::kUInt8; }

}  // namespace

DType Promote(DType a, DType b) {
  if (a == b) return a;
  if (std::pair(KindOf(a), ByteSize(a)) < std::pair(KindOf(b), ByteSize(b))) {
    std::swap(a, b);
  }
  if (KindOf(a) != KindOf(b)) {
    return b == DType::kFloat64 ? DType::kComplex128 : a;
  }
  const bool same_width = ByteSize(a) == ByteSize(b);
  if (IsInexact(a)) {
    if (!same_width) return a;
    return ByteSize(a) == 1 ? DType::kFloat16 : DType::kFloat32;
  }
  if (IsUnsigned(a) == IsUnsigned(b) || !(IsUnsigned(a) || same_width))
    return a;
  // A signed type needs twice the width to hold an unsigned one.
  constexpr DType kWider[] = {DType::kInt16, DType::kInt32, DType::kInt64,
                              DType::kFloat64};
  return kWider[std::countr_zero(static_cast<unsigned>(ByteSize(a)))];
}

DType PromoteWithScalar(DType tensor, DType scalar) {
  if (KindOf(scalar) <= KindOf(tensor)) return tensor;
  // A complex scalar leaves a floating tensor's precision as it is.
  return Promote(tensor, IsInexact(tensor) ? DType::kComplex64 : scalar);
}

int ByteSize(DType dtype) { return kByteSizes[static_cast<int>(dtype)]; }

absl::string_view DTypeName(DType dtype) {
  return kNames[static_cast<int>(dtype)];
}

std::optional<DType> ParseDType(absl::string_view name) {
  for (size_t i = 0; i < std::size(kNames); ++i) {
    if (kNames[i] == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

std::string AllDTypeNames() { return absl::StrJoin(kNames, ", "); }

}  // namespace shardplan
