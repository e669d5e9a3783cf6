add_library(shardplan_test_support STATIC server_process.cc subprocess.cc)
target_include_directories(shardplan_test_support PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(shardplan_test_support
  PUBLIC absl::status absl::statusor absl::strings
  PRIVATE absl::cleanup)
target_compile_definitions(shardplan_test_support PRIVATE
  SHARDPLAN_SERVER_PATH="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/shardplan-server")
add_dependencies(shardplan_test_support shardplan-server)
