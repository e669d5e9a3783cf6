#include "client/cli/quantity.h"

#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/charconv.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "absl/types/span.h"
#include "core/base/status_macros.h"

namespace shardplan::cli {
namespace {

struct Unit {
  absl::string_view name;
  double value;
};

// Binary units come last: they are read, but never written.
constexpr Unit kBytes[] = {{"B", 1},        {"kB", 1e3},     {"MB", 1e6},
                           {"GB", 1e9},     {"TB", 1e12},    {"KiB", 0x1p10},
                           {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
constexpr size_t kDecimalByteUnits = 5;
constexpr Unit kFlops[] = {{"", 1}, {"G", 1e9}, {"T", 1e12}, {"P", 1e15}};
constexpr Unit kSeconds[] = {
    {"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}};

enum class Zero { kRefused, kAllowed };

absl::StatusOr<double> Parse(absl::string_view text,
                             absl::Span<const Unit> units,
                             absl::string_view per, Zero zero) {
  text = absl::StripAsciiWhitespace(text);
  double number = 0;
  const auto [end, error] = absl::from_chars(text.begin(), text.end(), number);
  const absl::string_view name =
      absl::StripAsciiWhitespace(text.substr(end - text.begin()));
  const bool in_range = number > 0 || (number == 0 && zero == Zero::kAllowed);
  for (const Unit& unit : units) {
    const double value = number * unit.value;
    if (error == std::errc() && in_range && std::isfinite(value) &&
        name == absl::StrCat(unit.name, per)) {
      return value;
    }
  }
  const auto append = [&](std::string* out, const Unit& unit) {
    absl::StrAppend(out, unit.name.empty() ? "nothing" : unit.name, per);
  };
  return absl::InvalidArgumentError(absl::StrCat(
      "got '", text, "', but expected ",
      zero == Zero::kAllowed ? "a number of 0 or more" : "a positive number",
      ", then one of ", absl::StrJoin(units, ", ", append)));
}

std::string Format(double value, absl::Span<const Unit> units) {
  if (value == 0) return "0";
  // The thresholds allow for rounding, so that 999.7 kB is 1.00 MB.
  while (units.size() > 1 && value / units[0].value >= 999.5) {
    units.remove_prefix(1);
  }
  const double number = value / units[0].value;
  const bool whole_bytes = units[0].name == "B" && number == std::floor(number);
  const int decimals = whole_bytes || number >= 99.95 ? 0
                       : number >= 9.995              ? 1
                                                      : 2;
  return absl::StrFormat("%.*f %s", decimals, number, units[0].name);
}

}  // namespace

absl::StatusOr<double> ParseBytes(absl::string_view text) {
  return Parse(text, kBytes, "", Zero::kRefused);
}

absl::StatusOr<double> ParseBytesPerSecond(absl::string_view text) {
  return Parse(text, kBytes, "/s", Zero::kRefused);
}

absl::StatusOr<double> ParseFlops(absl::string_view text) {
  // No machine is slower, so a bare number below this was meant in teraflops.
  constexpr double kLeastBareRate = 1e5;
  ASSIGN_OR_RETURN(const double flops, Parse(text, kFlops, "", Zero::kRefused));
  double bare = 0;
  if (flops >= kLeastBareRate || !absl::SimpleAtod(text, &bare)) return flops;
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text, "', but expected a unit, as in ", bare,
                   "T, or a bare number of at least ", kLeastBareRate));
}

absl::StatusOr<double> ParseGap(absl::string_view text) {
  absl::string_view digits = text;
  const bool is_percent = absl::ConsumeSuffix(&digits, "%");
  double number = 0;
  if (absl::SimpleAtod(digits, &number) && (is_percent || number < 1)) {
    return is_percent ? number / 100 : number;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("got '", text,
                   "', but expected a percentage such as 1%, or a fraction "
                   "below 1 such as 0.01"));
}

absl::StatusOr<double> ParseSeconds(absl::string_view text) {
  return Parse(text, kSeconds, "", Zero::kAllowed);
}

absl::StatusOr<int64_t> ParseBudget(absl::string_view text) {
  if (text == "none") return 0;
  ASSIGN_OR_RETURN(const double bytes, ParseBytes(text));
  if (bytes >= 1 && bytes < 0x1p63) return std::llround(bytes);
  return absl::InvalidArgumentError(absl::StrCat(
      "got '", text, "', but expected from 1 to 2^63 bytes, or none"));
}

std::string FormatBytes(double bytes) {
  return Format(bytes, absl::MakeConstSpan(kBytes, kDecimalByteUnits));
}

std::string FormatSeconds(double seconds) { return Format(seconds, kSeconds); }

}  // namespace shardplan::cli
