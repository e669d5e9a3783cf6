#include "server/constants/version.h"

namespace shardplan::server {

const char* const kVersion = SHARDPLAN_VERSION;  // Set by the build.

}  // namespace shardplan::server
