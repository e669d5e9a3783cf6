#include "server/capacity/cpu_limit.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <string>
#include <thread>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"

namespace shardplan::server {
namespace {

using Path = std::filesystem::path;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// In cores. A cgroup without a quota says "max" in v2, and -1 in v1.
double Quota(const Path& cgroup, bool is_v2) {
  double quota = 0;
  double period = 0;
  if (is_v2) {
    std::ifstream(cgroup / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

// Every ancestor's quota applies. Starting at the mount also serves a container
// that has its own cgroup mounted there, but is told the path on the host.
double LeastQuota(Path mount, const Path& cgroup, bool is_v2) {
  double least = Quota(mount, is_v2);
  for (const Path& name : cgroup.relative_path()) {
    least = std::min(least, Quota(mount /= name, is_v2));
  }
  return least;
}

int AllowedCores() {
  cpu_set_t cores;
  // This fails on a machine with more cores than the set holds.
  return sched_getaffinity(0, sizeof(cores), &cores) == 0
             ? CPU_COUNT(&cores)
             : static_cast<int>(std::thread::hardware_concurrency());
}

}  // namespace

int UsableCores(const Path& root) {
  double cores = AllowedCores();
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // ID:CONTROLLERS:PATH, where v2 names no controllers.
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    const bool is_v2 = fields[1].empty();
    if (is_v2 || absl::c_linear_search(controllers, "cpu")) {
      const Path mount = root / "sys/fs/cgroup" / (is_v2 ? "" : "cpu");
      cores = std::min(cores, LeastQuota(mount, fields[2], is_v2));
    }
  }
  return static_cast<int>(std::ceil(cores));
}

}  // namespace shardplan::server
