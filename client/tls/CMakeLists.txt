# Reads and checks TLS files, for the C++ client and for the server.
add_library(shardplan_tls STATIC pem_files.cc)
set_target_properties(shardplan_tls PROPERTIES EXPORT_NAME tls)
target_include_directories(shardplan_tls PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
find_package(OpenSSL REQUIRED)  # gRPC depends on it too.
target_link_libraries(shardplan_tls
  PUBLIC absl::status absl::statusor absl::strings
  PRIVATE OpenSSL::SSL)
install(TARGETS shardplan_tls EXPORT shardplan)
