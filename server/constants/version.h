#ifndef SHARDPLAN_SERVER_CONSTANTS_VERSION_H_
#define SHARDPLAN_SERVER_CONSTANTS_VERSION_H_

namespace shardplan::server {

extern const char* const kVersion;

}  // namespace shardplan::server

#endif  // SHARDPLAN_SERVER_CONSTANTS_VERSION_H_
