add_library(shardplan_client STATIC client.cc connection.cc proxy.cc)
add_library(shardplan::client ALIAS shardplan_client)
set_target_properties(shardplan_client PROPERTIES EXPORT_NAME client)
target_compile_features(shardplan_client PUBLIC cxx_std_17)
target_include_directories(shardplan_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(shardplan_client
  PUBLIC shardplan::proto absl::status absl::statusor absl::time
  PRIVATE shardplan_tls)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardplan)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(shardplanConfigVersion.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS shardplan_client EXPORT shardplan)
install(DIRECTORY include/shardplan DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT shardplan NAMESPACE shardplan:: FILE shardplanTargets.cmake
        DESTINATION ${package_dir})
install(FILES shardplanConfig.cmake ${CMAKE_CURRENT_BINARY_DIR}/shardplanConfigVersion.cmake
        DESTINATION ${package_dir})
