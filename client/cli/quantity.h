// Sizes, rates and times with their units, as people type and read them.
#ifndef SHARDPLAN_CLIENT_CLI_QUANTITY_H_
#define SHARDPLAN_CLIENT_CLI_QUANTITY_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace shardplan::cli {

// Each takes a positive number and a unit. Case matters, so that bits are never
// read as bytes.
absl::StatusOr<double> ParseBytes(absl::string_view text);           // 80GB
absl::StatusOr<double> ParseBytesPerSecond(absl::string_view text);  // 3TB/s
absl::StatusOr<double> ParseFlops(absl::string_view text);  // 700T or 7e14
// Takes zero too.
absl::StatusOr<double> ParseSeconds(absl::string_view text);  // 20us
// A percentage, or a fraction below 1. The server checks the rest of its range.
absl::StatusOr<double> ParseGap(absl::string_view text);  // 1% or 0.01
// Whole bytes, or 0 for "none".
absl::StatusOr<int64_t> ParseBudget(absl::string_view text);

// Three significant digits and a decimal unit: "1.50 GB", "612 ms".
std::string FormatBytes(double bytes);
std::string FormatSeconds(double seconds);

}  // namespace shardplan::cli

#endif  // SHARDPLAN_CLIENT_CLI_QUANTITY_H_
