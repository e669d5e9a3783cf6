# find_package(shardplan) provides shardplan::client and shardplan::proto.
include(CMakeFindDependencyMacro)

find_dependency(absl CONFIG)
find_dependency(Protobuf MODULE)  # Debian ships no config file for it.
find_dependency(gRPC CONFIG)
find_dependency(OpenSSL)

include(${CMAKE_CURRENT_LIST_DIR}/shardplanTargets.cmake)
