#ifndef SHARDPLAN_SERVER_CAPACITY_CPU_LIMIT_H_
#define SHARDPLAN_SERVER_CAPACITY_CPU_LIMIT_H_

#include <filesystem>

namespace shardplan::server {

// How many threads can run at once: the cores that the process may use, or the
// CPU quota of its control group (v1 or v2), rounded up, if that is less.
// `root` holds proc/ and sys/.
int UsableCores(const std::filesystem::path& root = "/");

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CAPACITY_CPU_LIMIT_H_
