#include "tests/bench/dtensor.h"

#include <utility>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "tests/support/subprocess.h"

namespace shardplan::bench {

absl::StatusOr<double> DTensorMicroseconds(const std::string& python) {
  const ProcessResult result = RunProcess({python, SHARDPLAN_DTENSOR_SCRIPT});
  const std::pair<absl::string_view, absl::string_view> table_and_median =
      absl::StrSplit(result.out, " median ");
  double microseconds = 0;
  if (result.exit_code != 0 ||
      !absl::SimpleAtod(table_and_median.second, &microseconds)) {
    return absl::InternalError(absl::StrCat(
        python, " ", SHARDPLAN_DTENSOR_SCRIPT, " exited with code ",
        result.exit_code, " and gave no median\n", result.err));
  }
  absl::PrintF("\n%s", result.out);
  return microseconds;
}

}  // namespace shardplan::bench
