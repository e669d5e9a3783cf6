#include "core/placement/dtype.h"

#include <iterator>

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

}  // namespace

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
