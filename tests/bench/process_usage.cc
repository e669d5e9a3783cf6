#include "tests/bench/process_usage.h"

#include <cerrno>
#include <ctime>
#include <fstream>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace shardplan::bench {

absl::StatusOr<double> CpuSeconds(pid_t pid) {
  clockid_t clock = 0;
  timespec time = {};
  int error = clock_getcpuclockid(pid, &clock);
  if (error == 0 && clock_gettime(clock, &time) != 0) error = errno;
  if (error != 0) return absl::ErrnoToStatus(error, "cannot read a CPU clock");
  return static_cast<double>(time.tv_sec) +
         static_cast<double>(time.tv_nsec) * 1e-9;
}

absl::StatusOr<int64_t> PeakResidentBytes(pid_t pid) {
  const std::string path = absl::StrCat("/proc/", pid, "/status");
  std::ifstream file(path);
  int64_t kibibytes = 0;
  for (std::string word; file >> word;) {
    if (word == "VmHWM:" && file >> kibibytes) return kibibytes * 1024;
  }
  return absl::NotFoundError(absl::StrCat(path, " has no VmHWM"));
}

}  // namespace shardplan::bench
