#ifndef SHARDPLAN_SERVER_VERSION_H_
#define SHARDPLAN_SERVER_VERSION_H_

namespace shardplan::server {

inline constexpr char kVersion[] = SHARDPLAN_VERSION;  // Set by the build.

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_VERSION_H_
